"""What the nodes asked for. It travels with a model's clones as an attachment."""

from dataclasses import dataclass
from typing import Any

Patcher = Any  # ComfyUI's ModelPatcher
Module = Any  # a module of the host's, whose attributes no type describes
Options = dict[str, Any]  # ComfyUI's transformer_options

KEY = "thyme"
NETWORK = "diffusion_model."  # what the host puts before a layer's name


@dataclass(frozen=True)
class Linears:
    layers: tuple[str, ...]  # the blocks' attention and MLP linears
    exact: frozenset[str]  # the layers that `keep_exact` names
    source_bytes: int  # the model's size before any conversion


@dataclass(frozen=True)
class Settings:
    precision: str | None = None  # None without the attention patch
    memory: str = "balanced"
    linears: Linears | None = None  # None without the linear patch
    attention_backend: str = "auto"
    linear_backend: str = "auto"


def settings_of(model: Patcher) -> Settings:
    return model.get_attachment(KEY) or Settings()
