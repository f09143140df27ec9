"""SageAttention, in every flavour. The package itself is imported only when dispatch asks about it."""

from .compiled import SageAttention
from .public import SageHipAttention, SageTritonAttention

__all__ = ["SageAttention", "SageHipAttention", "SageTritonAttention"]
