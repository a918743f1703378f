import subprocess
import sys

import pytest
from attaching import HERE

sys.path.append(str(HERE.parent / "cases"))


@pytest.fixture(scope="session")
def without_tracing(tmp_path_factory):
    """A command that runs another with ptrace and `process_vm_writev` refused, as Yama refuses them."""
    program = tmp_path_factory.mktemp("seccomp") / "without-tracing"
    subprocess.run(["cc", HERE / "without_tracing.c", "-o", program], check=True)
    return [program]
