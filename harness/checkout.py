"""This checkout, as the package `comfy_thyme` whatever its folder is called, and ComfyUI's."""

import os
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def comfyui_path() -> Path:
    path = Path(os.environ.get("COMFYUI_PATH") or ROOT / ".dev" / "ComfyUI").resolve()
    if not (path / "comfy" / "cli_args.py").is_file():
        raise FileNotFoundError(f"No ComfyUI in {path}. Run `python dev.py setup`, or set COMFYUI_PATH to a checkout.")
    return path


def copy_checkout(target: Path) -> None:
    """The working tree, less its history, environment and caches."""
    caches = ".git", ".dev", ".*cache", ".hypothesis", "__pycache__", "build", "dist", "*.egg-info"
    shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(*caches))


def import_pack() -> None:
    # With the root on the path, our nodes/ and kernels/ would shadow ComfyUI's and Hugging Face's modules.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    # The root's __init__.py is only ComfyUI's entry point, so the package can do without it.
    spec = ModuleSpec("comfy_thyme", None, is_package=True)
    spec.submodule_search_locations = [str(ROOT)]
    sys.modules[spec.name] = module_from_spec(spec)
