"""Saves a model in ComfyUI's ConvRot INT8 format.

All but the converted weights is copied from the source file, not from the loaded model, whose weights the host may
have cast, moved or merged with LoRAs.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import folder_paths
import torch
from torch import Tensor

from ..guard.not_finite import is_finite
from ..hosts import trials
from ..hosts.comfy import convert
from ..hosts.comfy.formats import is_convrot, why_unconvertible
from ..hosts.comfy.loaded_layers import layers_in_place
from ..models import family_of
from ..settings import NETWORK, Module, Patcher, settings_of
from . import tensor_file
from .convert import with_progress
from .save_name import free_names
from .source_file import SourceFile, State

_ALREADY = "they are ConvRot INT8 already"


class Saved(NamedTuple):
    path: Path | None
    text: str  # what to tell the user


def save_int8(model: Patcher, filename_prefix: str) -> Saved:
    """Writes a new file in the output folder, unless the model is INT8 already."""
    with layers_in_place(model, ours=False):
        sources, causes = _layers_to_convert(model)
        if not sources and _ALREADY in causes:
            return Saved(None, "Nothing to save: this model is ConvRot INT8 already. You can remove this node.")
        if not sources:
            told = "; ".join(dict.fromkeys(causes)) or "the model has no repeated blocks with large linears"
            raise ValueError(f"Nothing was saved, as no block linear can be converted: {told}.")
        file = SourceFile(model)
        names = free_names(filename_prefix, file.path)
        file.require_same_as(model, sources)
    copied = {key: value for key, value in file.state.items() if not _is_replaced(key, sources)}
    plan = dict(copied)
    for name, source in sources.items():
        codes = torch.empty(source.out_features, source.in_features, dtype=torch.int8, device="meta")
        plan |= _entries(name, codes, torch.empty(len(codes), 1, dtype=torch.float32, device="meta"))

    trials.hold_for_model(model)
    damaged: list[str] = []
    tensors = itertools.chain(with_progress(copied.items()), _converted(model, sources))
    path = tensor_file.write_new(names, plan, _checked(tensors, file, sources, damaged), file.metadata)

    patched = len(set(model.patches).union(*model.hook_patches.values()))
    shown = path.relative_to(folder_paths.get_output_directory()).as_posix()
    lines = [
        *_warnings(damaged),
        f"Saved {shown} in the output folder ({path.stat().st_size / 1e9:.2f} GB).",
        "Press R, and Load Diffusion Model lists it.",
        f"{len(sources)} block linears were converted to INT8, and {len(causes)} are as in the source.",
        f"LoRAs and other patches, on {patched} weights, are NOT in the file. Load them on it as before."
        if patched
        else "No LoRA is merged into it.",
    ]
    return Saved(path, "\n".join(lines))


def _layers_to_convert(model: Patcher) -> tuple[dict[str, Module], list[str]]:
    """By name, and why not each other linear of the blocks."""
    network = model.model.diffusion_model
    linears = settings_of(model).linears
    sources, causes = {}, []
    for name in family_of(network).layers(network):
        source = model.get_model_object(NETWORK + name)
        if is_convrot(getattr(source, "weight", None)):
            causes.append(_ALREADY)
        elif linears is not None and name in linears.exact:
            causes.append("keep_exact names them")
        elif cause := why_unconvertible(source):
            causes.append(cause)
        else:
            sources[name] = source
    return sources, causes


def _checked(
    tensors: Iterable[tuple[str, Tensor]], file: SourceFile, sources: dict[str, Module], damaged: list[str]
) -> Iterator[tuple[str, Tensor]]:
    """Notes the source's keys that hold NaN or Inf. In a converted weight, one shows in its row's scale."""
    for key, tensor in tensors:
        if not is_finite(tensor):
            damaged.append(key.removesuffix("_scale") if _is_replaced(key, sources) else key)
        yield key, tensor
    file.require_untouched()


def _warnings(damaged: list[str]) -> list[str]:
    if not damaged:
        return []
    more = f" and {len(damaged) - 3} more" if len(damaged) > 3 else ""
    warning = f"the source has NaN or Inf in {', '.join(damaged[:3])}{more}, and so has the new file. Download it again"
    logging.getLogger("thyme").warning("Thyme: %s", warning)
    return [f"WARNING: {warning}."]


def _is_replaced(key: str, sources: dict[str, Module]) -> bool:
    """A converted layer keeps only its bias: any scales belong to its old format."""
    layer, _, parameter = key.rpartition(".")
    return layer in sources and parameter != "bias"


def _entries(name: str, codes: Tensor, scales: Tensor) -> State:
    return {f"{name}.{key}": value for key, value in convert.int8_state(codes, scales).items()}


def _converted(model: Patcher, sources: dict[str, Module]) -> Iterator[tuple[str, Tensor]]:
    for name, source in with_progress(sources.items()):
        yield from _entries(name, *convert.int8_weight(model, NETWORK + name, source)).items()
