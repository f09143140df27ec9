"""What dispatch and the kernels need to know about a device."""

import functools
from dataclasses import dataclass

import torch

# The most shared memory that one block may ask for. Every other arch from sm80 up gives at least an RTX card's.
_SHARED_KIB = {80: 163, 90: 227}
_RTX_SHARED_KIB = 99


@dataclass(frozen=True)
class Card:
    kind: str  # "cuda" for NVIDIA, "hip", "cpu", "mps", ...
    name: str
    arch: int = 0  # 86 for sm86; 0 unless the card is NVIDIA's
    multiprocessors: int = 1


def shared_limit(arch: int) -> int:
    return _SHARED_KIB.get(arch, _RTX_SHARED_KIB) * 1024


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type, device.type.upper())
    properties = torch.cuda.get_device_properties(device)
    # HIP reports a "compute capability" too, which says nothing about NVIDIA's instructions.
    if torch.version.hip:
        return Card("hip", properties.name, 0, properties.multi_processor_count)
    return Card("cuda", properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)
