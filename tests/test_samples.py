import subprocess
import sys
from pathlib import Path


def test_the_manuals_samples_are_what_vramscope_prints():
    script = Path(__file__).parents[1] / "scripts/renew-samples"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout}{done.stderr}If that is right, run scripts/renew-samples"
