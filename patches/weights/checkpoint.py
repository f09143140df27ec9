"""Saves a model in ComfyUI's ConvRot INT8 format.

All but the converted weights is copied from the source file, not from the loaded model, whose weights the host may
have cast, moved or merged with LoRAs.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import comfy.model_detection
import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import Tensor

from ..hosts import trials
from ..hosts.comfy import convert
from ..hosts.comfy.formats import is_convrot, why_unconvertible
from ..models import family_of
from ..settings import NETWORK, Module, Patcher, settings_of
from . import tensor_file
from .convert import with_progress

State = dict[str, Tensor]

# It names each layer's old format, and on loading it would overrule the new one.
_OLD_FORMATS = "_quantization_metadata"


def save_int8(model: Patcher, filename_prefix: str) -> str:
    """Writes a new file in the output folder, and returns what to tell the user."""
    if not filename_prefix.strip():
        raise ValueError("filename_prefix is empty. Give a name, such as diffusion_models/my_model_int8.")
    sources, left = _layers_to_convert(model)
    copied, metadata = _source_file(model)
    if missing := [name for name in sources if f"{name}.weight" not in copied]:
        raise ValueError(f"The model's file has no layer {missing[0]}. Load the model again, and then save it.")
    copied = {key: value for key, value in copied.items() if not _is_replaced(key, sources)}
    plan = dict(copied)
    for name, source in sources.items():
        codes = torch.empty(source.out_features, source.in_features, dtype=torch.int8, device="meta")
        plan |= _entries(name, codes, torch.empty(len(codes), 1, dtype=torch.float32, device="meta"))

    trials.hold_for(model.load_device, model.model.get_dtype_inference(), settings_of(model))
    output = folder_paths.get_output_directory()
    folder, stem, first, subfolder, _ = folder_paths.get_save_image_path(filename_prefix, output)
    names = (Path(folder, f"{stem}_{number:05}_.safetensors") for number in itertools.count(first))
    tensors = itertools.chain(with_progress(copied.items()), _converted(model, sources))
    path = tensor_file.write_new(names, plan, tensors, metadata)

    patched = len(set(model.patches).union(*model.hook_patches.values()))
    return "\n".join(
        [
            f"Saved {Path(subfolder, path.name).as_posix()} in the output folder ({path.stat().st_size / 1e9:.2f} GB).",
            f"{len(sources)} block linears were converted to INT8, and {left} are as in the source.",
            f"LoRAs and other patches, on {patched} weights, are NOT in the file. Load them on it as before."
            if patched
            else "No LoRA is merged into it.",
        ]
    )


def _layers_to_convert(model: Patcher) -> tuple[dict[str, Module], int]:
    """By name, and how many other linears the blocks have."""
    network = model.model.diffusion_model
    family = family_of(network)
    if family is None:
        raise ValueError(f"Thyme saves Wan and MiniMax H3, and this model is {type(model.model).__name__}.")
    linears = settings_of(model).linears
    sources, causes = {}, []
    for name in family.layers(network):
        source = model.get_model_object(NETWORK + name)
        if linears is not None and name in linears.exact:
            causes.append("keep_exact names them")
        elif is_convrot(getattr(source, "weight", None)):
            causes.append("they are ConvRot INT8 already")
        elif cause := why_unconvertible(source):
            causes.append(cause)
        else:
            sources[name] = source
    if not sources:
        raise ValueError(f"Nothing was saved, as no block linear can be converted: {'; '.join(dict.fromkeys(causes))}.")
    return sources, len(causes)


def _source_file(model: Patcher) -> tuple[State, dict[str, str]]:
    """The diffusion model's tensors, mapped and not read, under the names that the host gives them as it loads."""
    loader, arguments, *_ = model.cached_patcher_init or (None, [])
    if loader not in (comfy.sd.load_diffusion_model, comfy.sd.load_checkpoint_guess_config):
        raise ValueError("Thyme cannot find this model's file. Load it with Load Diffusion Model or Load Checkpoint.")
    state, metadata = comfy.utils.load_torch_file(arguments[0], return_metadata=True)
    state, metadata = comfy.utils.convert_old_quants(state, metadata=metadata)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
    if inner := comfy.utils.state_dict_prefix_replace(state, {prefix: ""}, filter_keys=True):
        state, metadata = comfy.utils.convert_old_quants(inner, metadata=metadata)
    return state, {key: value for key, value in metadata.items() if key != _OLD_FORMATS}


def _is_replaced(key: str, sources: dict[str, Module]) -> bool:
    """A converted layer keeps only its bias: any scales belong to its old format."""
    layer, _, parameter = key.rpartition(".")
    return layer in sources and parameter != "bias"


def _entries(name: str, codes: Tensor, scales: Tensor) -> State:
    return {f"{name}.{key}": value for key, value in convert.int8_state(codes, scales).items()}


def _converted(model: Patcher, sources: dict[str, Module]) -> Iterator[tuple[str, Tensor]]:
    for name, source in with_progress(sources.items()):
        yield from _entries(name, *convert.int8_weight(model, NETWORK + name, source)).items()
