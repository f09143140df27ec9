"""This checkout as the package `comfy_thyme`, whatever its folder is called."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def import_pack() -> None:
    # With the root on the path, our nodes/ and kernels/ would shadow ComfyUI's and Hugging Face's modules.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    spec = importlib.util.spec_from_file_location("comfy_thyme", ROOT / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules[spec.name] = pack = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pack)
