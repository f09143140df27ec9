"""Development support for the tests, the demo and the benchmarks. Importing it makes `comfy_thyme` importable."""

from .checkout import ROOT, import_pack

import_pack()

__all__ = ["ROOT"]
