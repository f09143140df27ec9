"""`python <the pack's folder> doctor`, or `python -m comfy_thyme doctor` when it is installed."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

PACKAGE = "comfy_thyme"


def _name_this_folder() -> None:
    """Run by path, the folder has no package name, and is on the path, where its `kernels` would shadow others'."""
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = ModuleSpec(PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[PACKAGE] = module_from_spec(spec)


if __name__ == "__main__":
    if not __package__:
        _name_this_folder()
    sys.exit(importlib.import_module(f"{__package__ or PACKAGE}.doctor.cli").main())
