"""The standard models at their real width, with a few blocks of random weights, and the videos that they sample."""

import functools
import gc
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from harness import models
from harness.host import Host, Model, Size
from harness.measure import DEVICE

FORMS: dict[str, Callable[..., models.State]] = {
    "bf16": lambda state, layers=None: state,
    "int8": models.int8_convrot,
    "fp8": functools.partial(models.scaled_fp8, matmul=False),
    "fp8-matmul": models.scaled_fp8,
}


@dataclass(frozen=True)
class Workload:
    make: Callable[..., models.State]
    widths: tuple[int, ...]
    size: Size
    text: int
    blocks: int = 4

    @property
    def family(self) -> str:
        return "h3" if self.make is models.h3 else "wan"

    def tiny(self) -> "Workload":
        return replace(self, widths=(), size=(96, 96, 22 if self.family == "h3" else 9), text=16, blocks=2)

    def weights(self) -> models.State:
        with DEVICE:
            return models.cast(self.make(*self.widths, layers=self.blocks), torch.bfloat16)

    def checkpoint(self, form: str) -> models.State:
        return FORMS[form](self.weights())


WORKLOADS = {
    "h3": Workload(models.h3, (5376, 56, 14336), (1344, 768, 124), text=100),
    "wan14b-480p": Workload(models.wan, (5120, 13824), (832, 480, 81), text=512),
    "wan14b-720p": Workload(models.wan, (5120, 13824), (1280, 720, 81), text=512),
    "wan5b": Workload(models.wan_5b, (3072, 14336), (1280, 704, 121), text=512),
}


def deep_model(host: Host, workload: Workload, blocks: int, form: str, metadata: dict[str, str] | None = None) -> Model:
    """Its blocks share a few blocks' bytes in the file, yet the host loads and moves the weights of each."""
    import comfy.sd
    import comfy.utils

    distinct = 2
    weights = replace(workload, blocks=distinct).checkpoint(form)
    file = host.put("diffusion_models", f"deep-{workload.family}-{blocks}-{form}", weights)
    state = comfy.utils.load_torch_file(str(host.base_directory / "models" / "diffusion_models" / file))
    for name, tensor in list(state.items()):
        if block := re.fullmatch(r"blocks\.(\d+)\.(.+)", name):
            state |= {f"blocks.{index}.{block[2]}": tensor for index in range(int(block[1]), blocks, distinct)}
    return comfy.sd.load_diffusion_model_state_dict(state, metadata=metadata)


class Checkpoints:
    """Writes and loads each checkpoint once, and keeps those of one model at a time."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._model_key: object = None
        self._loaded: dict[str, Model] = {}
        self._kept: list[Model] = []

    def get(self, workload: Workload, form: str) -> Model:
        key = (workload.make, workload.widths, workload.blocks)
        if key != self._model_key:
            self.release()
            self._model_key = key
        if form not in self._loaded:
            self._loaded[form] = self._host.load(form, workload.checkpoint(form))
        return self._loaded[form]

    def keep(self, model: Model) -> Model:
        """Holds a sampled clone, as ComfyUI's cache would: the host cannot unload a model through a dead clone."""
        self._kept.append(model)
        return model

    def release(self) -> None:
        import comfy.model_management

        comfy.model_management.unload_all_models()
        self._loaded.clear()
        self._kept.clear()
        gc.collect()
        comfy.model_management.soft_empty_cache()
