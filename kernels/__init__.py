"""8-bit attention and linears on plain tensors. Nothing here needs ComfyUI, and no function changes its inputs."""

from .attention import PreparedKV, attend, attend_prepared, prepare_kv
from .dispatch import BackendUnavailableError
from .linear import int8_linear, quantize_rows, quantize_weight
from .sparse import attend_sparse

__all__ = [
    "BackendUnavailableError",
    "PreparedKV",
    "attend",
    "attend_prepared",
    "attend_sparse",
    "int8_linear",
    "prepare_kv",
    "quantize_rows",
    "quantize_weight",
]
