"""The file that a model was loaded from, which may have been replaced since."""

from collections.abc import Container
from pathlib import Path

import comfy.model_detection
import comfy.sd
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..settings import NETWORK, Patcher

State = dict[str, Tensor]

# It names each layer's old format, and on loading it would overrule the new one.
_OLD_FORMATS = "_quantization_metadata"
_SAMPLE = 1 << 16


class SourceFile:
    """The diffusion model's tensors, mapped and not read, under the names that the host gives them as it loads."""

    def __init__(self, model: Patcher) -> None:
        loader, arguments, *_ = model.cached_patcher_init or (None, [])
        known = loader in (comfy.sd.load_diffusion_model, comfy.sd.load_checkpoint_guess_config)
        if not known or not Path(arguments[0]).is_file():
            raise ValueError(
                "Thyme cannot find this model's file. Load it with Load Diffusion Model or Load Checkpoint."
            )
        self.path = Path(arguments[0])
        self._opened = self._stamp()
        state, metadata = comfy.utils.load_torch_file(arguments[0], return_metadata=True)
        state, metadata = comfy.utils.convert_old_quants(state, metadata=metadata)
        prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
        if inner := comfy.utils.state_dict_prefix_replace(state, {prefix: ""}, filter_keys=True):
            state, metadata = comfy.utils.convert_old_quants(inner, metadata=metadata)
        self.state: State = state
        self.metadata = {key: value for key, value in (metadata or {}).items() if key != _OLD_FORMATS}

    def require_same_as(self, model: Patcher, converted: Container[str]) -> None:
        """The host keeps no note of which file it read, so the values are compared: a sample, in `converted` layers."""
        for key, loaded in _unpatched_state(model).items():
            layer, _, parameter = key.rpartition(".")
            is_converted = layer in converted and parameter == "weight"
            if key in self.state and parameter != "comfy_quant":
                count = _SAMPLE if is_converted else loaded.numel()
                if not _loads_as(self.state[key], loaded, model.model.get_dtype_inference(), count):
                    raise self._replaced(f"its {key} differs")
            elif is_converted:
                raise self._replaced(f"it has no {key}")

    def require_untouched(self) -> None:
        if self._stamp() != self._opened:
            raise self._replaced("it changed during the save")

    def _stamp(self) -> tuple[int, int]:
        found = self.path.stat()
        return found.st_size, found.st_mtime_ns

    def _replaced(self, sign: str) -> ValueError:
        return ValueError(
            f"Nothing was saved, as {self.path.name} is no longer the model that is loaded: {sign}. "
            "Restart ComfyUI, and save again."
        )


def _unpatched_state(model: Patcher) -> State:
    """A clone that is loaded may have merged its LoRAs into the shared layers."""
    state = model.model.diffusion_model.state_dict()
    for path, backup in model.backup.items():
        if (key := path.removeprefix(NETWORK)) in state:
            state |= (
                backup.weight.state_dict(key) if isinstance(backup.weight, QuantizedTensor) else {key: backup.weight}
            )
    return state


def _loads_as(stored: Tensor, loaded: Tensor, compute: torch.dtype, count: int) -> bool:
    """The host may have cast it, and by way of the type that it computes in."""
    if stored.numel() != loaded.numel():
        return False
    stored, loaded = stored.flatten()[:count], loaded.flatten()[:count].cpu()
    if stored.dtype == torch.uint8 and loaded.itemsize == 1:  # FP8, as some files hold it
        stored = stored.view(loaded.dtype)
    casts = (stored.to(first).to(loaded.dtype) for first in (loaded.dtype, compute))
    return any(torch.equal(cast.view(torch.uint8), loaded.view(torch.uint8)) for cast in casts)  # a NaN equals itself
