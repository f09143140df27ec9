"""What a backend declares about itself, and about a call, for the dispatcher to read."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .cards import Card

HALF_DTYPES = (torch.bfloat16, torch.float16)
TENSOR_CORE_ARCHS = range(80, 1000)


class Call(NamedTuple):
    """The facts about a call that decide who can run it."""

    device: torch.device
    dtype: torch.dtype
    width: int  # attention's head size, or a linear's input width
    needs: tuple[str, ...] = ()  # anything beyond the plain operation, worded to fit "does not support ..."
    size: tuple[int, ...] = ()  # along the dimensions of its spec's ladder; none means large
    lowest_memory: bool = False


@dataclass(frozen=True)
class Support:
    """What a backend can do. None allows anything."""

    kinds: Collection[str] | None = None
    archs: Collection[int] | None = None  # applies to NVIDIA cards only
    dtypes: Collection[torch.dtype] | None = None
    widths: Collection[int] | None = None
    features: Collection[str] | None = None

    def rules_out_card(self, card: Card) -> str | None:
        if self.kinds is not None and card.kind not in self.kinds:
            makers = " or ".join({"cuda": "an NVIDIA GPU", "hip": "an AMD GPU"}.get(kind, kind) for kind in self.kinds)
            return f"it needs {makers}, and this runs on {card.name}"
        if card.kind == "cuda" and self.archs is not None and card.arch not in self.archs:
            return f"it has no kernel for {card.name} (sm{card.arch})"
        return None

    def rules_out_call(self, call: Call) -> str | None:
        if self.dtypes is not None and call.dtype not in self.dtypes:
            return f"it does not support {call.dtype}"
        if self.widths is not None and call.width not in self.widths:
            return f"it does not support a width of {call.width}"
        missing = [need for need in call.needs if self.features is not None and need not in self.features]
        return f"it does not support {missing[0]}" if missing else None


class Backend:
    name: str  # "thyme-mma" also answers to its family's name, "thyme"
    support = Support()
    automatic = True  # whether `auto` may pick it
    plain = False  # whether it is plain PyTorch, which needs no trial and takes what others decline
    frugal = False  # whether it meets `memory: lowest`
    packages: tuple[str, ...] = ()  # those of others that it runs; a change to one calls for a new trial
    cure = "please report this, with the output of `doctor --json`"  # for a failed trial
    patience = 60.0  # seconds for a step of its trial

    def competes(self, card: Card) -> bool:
        """Whether it is worth a place in the trial that `auto` holds."""
        return self.automatic and self.support.rules_out_card(card) is None

    def unavailable(self, card: Card) -> str | None:
        """Why this backend cannot run on the card at all, with the cure if there is one."""
        return self.support.rules_out_card(card)

    def declines(self, call: Call) -> str | None:
        """Why this backend, though available, leaves the call to another."""
        return self.support.rules_out_call(call)

    def load(self, call: Call) -> None:
        """Builds and loads what the call needs, or raises KernelError."""
