"""Development support for the tests, the demo and the benchmarks. Importing it makes `comfy_thyme` importable."""

import os

from .checkout import ROOT, import_pack

# ComfyUI's main.py chooses this allocator, which PyTorch reads as it is imported.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
import_pack()

__all__ = ["ROOT"]
