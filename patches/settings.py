"""What the nodes asked for. It travels with a model's clones as an attachment."""

from dataclasses import dataclass
from typing import Any

Patcher = Any  # ComfyUI's ModelPatcher
Module = Any  # a module of the host's, whose attributes no type describes
Options = dict[str, Any]  # ComfyUI's transformer_options

KEY = "thyme"
ATTENTION, LINEARS = "attention", "linears"  # what the guard samples in a block
NETWORK = "diffusion_model."  # what the host puts before a layer's name
# Healthy attention is off by 0.04 at most and a linear by 0.01; one overwhelmed by outlier keys, by 0.08 or more.
ERROR_BUDGET = 0.06


@dataclass(frozen=True)
class Linears:
    layers: tuple[str, ...]  # the blocks' attention and MLP linears
    exact: frozenset[str]  # the layers that `keep_exact` names


@dataclass(frozen=True)
class Settings:
    precision: str | None = None  # None without the attention patch
    memory: str = "balanced"
    linears: Linears | None = None  # None without the linear patch
    attention_backend: str = "auto"
    linear_backend: str = "auto"
    attention_budget: float = 0.0  # 0 where the guard is off
    linear_budget: float = 0.0

    @property
    def fuses_blocks(self) -> bool:
        return self.linears is not None and self.precision is not None

    def budget(self, kind: str) -> float:
        return self.attention_budget if kind == ATTENTION else self.linear_budget


def settings_of(model: Patcher) -> Settings:
    return model.get_attachment(KEY) or Settings()
