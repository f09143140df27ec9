"""What the nodes asked for. It travels with a model's clones as an attachment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Patcher = Any  # ComfyUI's ModelPatcher
Module = Any  # a module of the host's, whose attributes no type describes
Options = dict[str, Any]  # ComfyUI's transformer_options

KEY = "thyme"
ATTENTION, SPARSE, LINEARS = "attention", "sparse attention", "linears"  # what the guard samples in a block
NETWORK = "diffusion_model."  # what the host puts before a layer's name
# Healthy attention is off by 0.04 at most and a linear by 0.01; one overwhelmed by outlier keys, by 0.08 or more.
ERROR_BUDGET = 0.06
# A trained model's median head is off by 0.07 at the default share, and a head of random weights by 0.4.
SPARSE_BUDGET = 0.15


@dataclass(frozen=True)
class Linears:
    layers: tuple[str, ...]  # the blocks' attention and MLP linears
    exact: frozenset[str]  # the layers that `keep_exact` names


@dataclass(frozen=True)
class Sparse:
    keep: float
    start_percent: float
    end_percent: float
    budget: float

    def covers(self, sigma: float, sigma_at: Callable[[float], float]) -> bool:
        """By the noise, so that a second expert goes on where the first stopped. A step on a bound has passed it."""
        begun, ended = (sigma <= sigma_at(percent) * 1.0001 for percent in (self.start_percent, self.end_percent))
        return begun and (self.end_percent == 1 or not ended)


@dataclass(frozen=True)
class Settings:
    precision: str | None = None  # None without the attention patch
    memory: str = "balanced"
    linears: Linears | None = None  # None without the linear patch
    attention_backend: str = "auto"
    linear_backend: str = "auto"
    attention_budget: float = 0.0  # 0 where the guard is off
    linear_budget: float = 0.0
    sparse: Sparse | None = None

    @property
    def fuses_blocks(self) -> bool:
        return self.linears is not None and self.precision is not None

    def budget(self, kind: str) -> float:
        budgets = {ATTENTION: self.attention_budget, LINEARS: self.linear_budget}
        return budgets.get(kind, self.sparse.budget if self.sparse else 0.0)

    @property
    def sparse_backend(self) -> str:
        """SageAttention has no sparse kernels."""
        return "auto" if self.attention_backend.startswith("sage") else self.attention_backend


def settings_of(model: Patcher) -> Settings:
    return model.get_attachment(KEY) or Settings()
