"""`vramscope completions`, in a real shell."""

import subprocess

import pytest

COMPLETE = """
source <(vramscope completions bash)
COMP_WORDS=(vramscope "$@") COMP_CWORD=$#
_vramscope vramscope "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("fi", "fix fit"), ("run --max", "--max-size"), ("report --fail-on w", "warning")],
)
def test_bash_completes_commands_options_and_values(typed, offered):
    output = subprocess.check_output(["bash", "-c", COMPLETE, "bash", *typed.split()], text=True)
    assert output.split() == offered.split()
