"""Runs the tests that need other node packs, after installing those packs' requirements.

python dev.py peers FOLDER [ARGS...]   FOLDER has the checkouts, as custom_nodes does; ARGS go to pytest
"""

import os
import subprocess
import sys
from pathlib import Path

from .checkout import ROOT

# The variable that the tests read, and the pack's repository on GitHub.
PACKS = {
    "THYME_GGUF_PATH": "city96/ComfyUI-GGUF",
    "THYME_KJNODES_PATH": "kijai/ComfyUI-KJNodes",
    "THYME_TEACACHE_PATH": "welltop-cn/ComfyUI-TeaCache",
    "THYME_BLOCKSWAP_PATH": "lum3on/ComfyUI_NativeBlockSwap",
    "THYME_WRAPPER_PATH": "kijai/ComfyUI-WanVideoWrapper",
}


def find(folder: Path) -> dict[str, Path]:
    """The checkouts that are there, by their variables. The Manager names folders in lower case."""
    present = {path.name.lower(): path for path in folder.glob("*")}
    names = {variable: repository.partition("/")[2].lower() for variable, repository in PACKS.items()}
    return {variable: present[name] for variable, name in names.items() if name in present}


def main(arguments: list[str]) -> int:
    if not arguments:
        print(__doc__, file=sys.stderr)
        return 2
    folder, *for_pytest = arguments
    found = find(Path(folder))
    if missing := [f"  git clone https://github.com/{PACKS[variable]}" for variable in PACKS if variable not in found]:
        print(f"Some packs are not in {folder}. Run there:", *missing, sep="\n", file=sys.stderr)
        return 1
    lists = [f"--requirement={path}" for checkout in found.values() for path in checkout.glob("requirements.txt")]
    if status := subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *lists], check=False).returncode:
        return status
    environment = os.environ | {variable: str(path) for variable, path in found.items()}
    tests = [sys.executable, "-m", "pytest", "--exhaustive", "-m", "peers", *for_pytest]
    return subprocess.run(tests, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
