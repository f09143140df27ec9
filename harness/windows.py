"""Runs the tests that depend on the system on a Windows Python under Wine, laid out as ComfyUI's portable build is.

python dev.py windows [ARGS...]   ARGS go to pytest, in place of the usual tests

It needs `wine`, `micromamba` and `lld-link` on PATH. Everything else goes into .dev/windows.
"""

import os
import runpy
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from .checkout import ROOT, comfyui_path, copy_checkout

TESTS = [
    "tests/test_doctor.py",
    "tests/test_windows.py",
    "tests/release",
    "tests/kernels/test_jit.py",
    "tests/kernels/test_privacy.py",
    "tests/kernels/test_trials.py",
    "tests/patches/test_unsound_backends.py",
    "tests/patches/weights/test_checkpoint.py",
    "tests/patches/weights/test_convert.py",
    "tests/patches/weights/test_tensor_file.py",
]
PYTHON_VERSION, CUDA = "3.12", "13.0"
PACKAGES = ["torch==2.9.1", "torchvision==0.24.1", "torchaudio==2.9.1", f"nvidia-cuda-nvrtc=={CUDA}.*"]

HOME = ROOT / ".dev" / "windows"
PORTABLE = HOME / "Vidéos de Zoë (portable)"
PYTHON = PORTABLE / "python_embeded"
COMFYUI = PORTABLE / "ComfyUI"
PACK = COMFYUI / "custom_nodes" / "Thymé 0.2"


def on_windows(path: Path) -> str:
    return f"Z:{path}".replace("/", "\\")


def wine(*command: str, cwd: Path = HOME) -> int:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("THYME_", "PYTHON"))}
    environment = inherited | {
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": "-all",
        # Python's own C runtime, as Wine's lacks functions; no offer to install Mono or Gecko, and no debugger.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
        "WINEPATH": on_windows(PYTHON / "Library" / "bin"),
        "KMP_AFFINITY": "disabled",  # OpenMP would call a function that Wine lacks
        "LC_ALL": "C.UTF-8",  # how Wine reads file names. Python's own encoding there is still cp1252
        "COMFYUI_PATH": on_windows(COMFYUI),
    }
    # Of Linux's handles, only pipes are valid standard streams there.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        ["wine", *command], cwd=cwd, env=environment, encoding="cp1252", errors="replace", **pipes
    ) as run:
        run.stdin.close()
        for line in run.stdout:
            print(line, end="", flush=True)
    return run.returncode


def install(requirements: list[str]) -> None:
    print("Installing a Windows Python and PyTorch: about 2 GB, the first time", flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    PORTABLE.mkdir(parents=True)
    made, site = HOME / "python", PYTHON / "Lib" / "site-packages"
    create = ["create", "--yes", "--quiet", "--platform=win-64", "--channel=conda-forge", "--always-copy"]
    subprocess.run(["micromamba", *create, "--prefix", made, f"python={PYTHON_VERSION}"], check=True)
    made.rename(PYTHON)
    # Not pip, which would follow the dependencies that packages have on Linux.
    target = [
        "--python-platform=windows",
        f"--python-version={PYTHON_VERSION}",
        "--only-binary=:all:",
        "--target",
        site,
    ]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--quiet", *target, *requirements], check=True)

    # With this file, Python ignores PYTHONPATH and the current folder.
    (PYTHON / f"python{PYTHON_VERSION.replace('.', '')}._pth").write_text("../ComfyUI\nLib\nDLLs\n.\nimport site\n")
    shutil.rmtree(PYTHON / "Lib" / "venv")  # the portable build has none
    # Both call functions that Wine lacks, and Python does without them.
    (PYTHON / "DLLs" / "_wmi.pyd").unlink()
    (site / "sitecustomize.py").write_text("import _winapi\n\ndel _winapi.CopyFile2\n")
    # The index has only a CPU build for Windows. It is given the NVRTC of a CUDA build, where that has it.
    for name in (f"nvrtc64_{CUDA.replace('.', '')}_0.dll", f"nvrtc-builtins64_{CUDA.replace('.', '')}.dll"):
        next(site.glob(f"nvidia/**/{name}")).rename(site / "torch" / "lib" / name)
    with (site / "torch" / "version.py").open("a") as version:
        version.write(f"cuda = {CUDA!r}\n")
    if wine("winecfg", "-v", "win10"):
        raise RuntimeError("Wine did not start")
    add_random_numbers()


def add_random_numbers() -> None:
    """Packages written in Rust import ProcessPrng, which Wine 8 lacks. An older function does the same."""
    library = HOME / "prefix" / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        (exports := HOME / "random.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        (empty := HOME / "empty.obj").write_bytes(struct.pack("<H18x", 0x8664))  # for x64: the linker wants an input
        subprocess.run(["lld-link", "-dll", "-noentry", f"-def:{exports}", f"-out:{library}", empty], check=True)


def set_up() -> None:
    host = runpy.run_path(str(ROOT / "dev.py"))["host_requirements"](comfyui_path())
    requirements = [*PACKAGES, "pytest", "hypothesis", *(line for line in host if not line.startswith("comfyui-"))]
    stamp, wanted = HOME / "installed.txt", "\n".join([PYTHON_VERSION, str(comfyui_path()), *requirements])
    if not stamp.exists() or stamp.read_text("utf-8") != wanted:
        install(requirements)
        shutil.copytree(comfyui_path(), COMFYUI, ignore=_what_users_add)
        stamp.write_text(wanted, "utf-8")
    shutil.rmtree(PACK, ignore_errors=True)
    copy_checkout(PACK)


def _what_users_add(folder: str, _names: list[str]) -> list[str]:
    return [".git", "custom_nodes", "input", "models", "output", "venv"] if Path(folder) == comfyui_path() else []


def main(arguments: list[str]) -> int:
    if missing := [program for program in ("wine", "micromamba", "lld-link") if not shutil.which(program)]:
        print(f"This needs {', '.join(missing)} on PATH; see docs/development.md.", file=sys.stderr)
        return 1
    set_up()
    return wine(on_windows(PYTHON / "python.exe"), "-m", "pytest", "--exhaustive", *(arguments or TESTS), cwd=PACK)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
