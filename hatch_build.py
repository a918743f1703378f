"""Builds the command and every library with one run of cargo, and puts them in the wheel."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMMAND = "vramscope"
LIBRARY_PREFIX = "libvramscope"


def build(root: str) -> list[Path]:
    """Returns the files that cargo made, wherever its settings put them."""
    cargo = shutil.which(os.environ.get("CARGO", "cargo"))
    if cargo is None:
        raise SystemExit("cargo is not on PATH: building vramscope needs Rust (https://rustup.rs)")
    command = [cargo, "build", "--release", "--workspace", "--locked"]
    # The stable ABI is the same for every Python, so no interpreter has to be found or can cause a rebuild.
    done = subprocess.run(
        [*command, "--message-format", "json-render-diagnostics"],
        cwd=root,
        env={**os.environ, "PYO3_NO_PYTHON": "1"},
        stdout=subprocess.PIPE,
    )
    if done.returncode != 0:
        raise SystemExit("cargo could not build vramscope: its reason is above")
    messages = map(json.loads, done.stdout.splitlines())
    return [Path(file) for message in messages for file in message.get("filenames", [])]


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"
        for file in build(self.root):
            if file.name == COMMAND:
                build_data["shared_scripts"][str(file)] = COMMAND
            elif file.name.startswith(LIBRARY_PREFIX) and file.suffix == ".so":
                installed = f"vramscope/{file.stem.removeprefix(LIBRARY_PREFIX)}.abi3.so"
                build_data["force_include"][str(file)] = installed
                if version == "editable":
                    # Python imports from the checkout, while the command looks in site-packages.
                    link = Path(self.root, "python", installed)
                    link.unlink(missing_ok=True)
                    link.symlink_to(file)
