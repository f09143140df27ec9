"""The child's entry point. It runs by path, and takes the pack's name and where to find modules from its parent.

A cloned pack has only the name that ComfyUI made up, and Windows' portable Python ignores PYTHONPATH.
"""

import ctypes
import gc
import importlib
import os
import pickle
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_NO_ERROR_DIALOGS = 0x8003


class KnownFolders:
    """Packs put their folders first on the parent's path, where a logging.py hides what the parent had imported."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.paths = {name: [folder] for name, folder in folders.items()}
        self.paths |= dict.fromkeys(sys.stdlib_module_names - {*sys.builtin_module_names}, sys.path.copy())

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self.paths[name]) if name in self.paths else None


if __name__ == "__main__":
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)  # or a crash, or a missing DLL, waits for a click
    pack, path, folders, request = pickle.load(sys.stdin.buffer)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), KnownFolders(folders))
    sys.path[:] = path
    sys.modules[pack] = ModuleType(pack)
    sys.modules[pack].__path__ = [str(Path(__file__).parents[2])]
    gc.disable()  # importing PyTorch makes no garbage, and looking for some takes a fifth of its time
    runner = importlib.import_module(f"{pack}.kernels.trials.runner")
    gc.freeze()
    gc.enable()
    runner.serve(request)
    os._exit(0)  # a tidy exit takes a second, and the parent is waiting for the card's memory
