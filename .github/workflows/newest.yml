# CI installs pinned versions. This finds out when a new release of PyTorch or of a library breaks vramscope.
name: Newest libraries

on:
  schedule:
    - cron: "43 3 * * 4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      VRAMSCOPE_UNPINNED: "1"
      # Kept recordings say nothing of a new release, so their programs are run.
      VRAMSCOPE_TEST_ALL: "1"
      CARGO_INCREMENTAL: "0"
      CARGO_PROFILE_DEV_DEBUG: "false"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: scripts/example
      - run: scripts/test
      - name: List the versions that were tried
        if: always()
        run: .venv/bin/pip freeze
