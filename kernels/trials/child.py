"""The child's entry point. It runs by path, and takes the pack's name and the import path from its parent.

A cloned pack has only the name that ComfyUI made up, and Windows' portable Python ignores PYTHONPATH.
"""

import gc
import importlib
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    pack, sys.path[:], request = pickle.load(sys.stdin.buffer)
    sys.modules[pack] = ModuleType(pack)
    sys.modules[pack].__path__ = [str(Path(__file__).parents[2])]
    gc.disable()  # importing PyTorch makes no garbage, and looking for some takes a fifth of its time
    runner = importlib.import_module(f"{pack}.kernels.trials.runner")
    gc.freeze()
    gc.enable()
    runner.serve(request)
    os._exit(0)  # a tidy exit takes a second, and the parent is waiting for the card's memory
