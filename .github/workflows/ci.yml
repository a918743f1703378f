name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The others' layouts are checked too.
          python-version: |
            3.10
            3.12
            3.13
            3.11
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Once a week, run the programs whose kept recordings otherwise stand in for them
        if: github.event_name == 'schedule'
        run: echo VRAMSCOPE_TEST_ALL=1 >>"$GITHUB_ENV"
      - run: .ci/run

  wheel:
    uses: ./.github/workflows/wheel.yml
