"""A real ComfyUI in this process: on the GPU with dynamic VRAM where there is one, else on the CPU.

COMFYUI_PATH names the checkout; without it, the one that `dev.py` fetched is used.
PYTORCH_CUDA_ALLOC_CONF=backend:native is ComfyUI's --disable-cuda-malloc.
THYME_CLASSIC_VRAM=1 chooses ComfyUI's classic memory management on a GPU.
ComfyUI reads its flags as it is imported, so its modules are imported late here, and a process has one host.
"""

import asyncio
import functools
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from . import models
from .checkout import ROOT, comfyui_path

Model = Any  # ComfyUI's ModelPatcher
Size = tuple[int, int, int]  # width, height, frames


@functools.cache
def start() -> "Host":
    """The process's host, with this checkout installed as a node pack."""
    host = Host(comfyui_path())
    host.install(ROOT)
    return host


CAUSAL = {"config": json.dumps({"transformer": {"causal_ar": True}})}  # the metadata that makes Wan causal


class Host:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._base = tempfile.TemporaryDirectory(prefix="thyme-host-", ignore_cleanup_errors=True)
        self.base_directory = Path(self._base.name)
        self.nodes = _boot(path, self.base_directory)

    def install(self, path: Path) -> None:
        """Loads a node pack or a node file the way ComfyUI does as it starts."""
        if not asyncio.run(self.nodes.load_custom_node(str(path.resolve()))):
            raise RuntimeError(f"ComfyUI cannot load {path} as a node pack; its log says why")

    def do_without_server(self) -> None:
        """Some packs look up ComfyUI's web server as they are imported, for previews, and this host runs none."""
        sys.modules.setdefault("server", ModuleType("server")).PromptServer = SimpleNamespace(instance=None)

    def module(self, name: str) -> ModuleType:
        """A module, such as "kernels.linear", of the copy that ComfyUI loaded, which is not `comfy_thyme`."""
        return importlib.import_module(f"{str(ROOT).replace('.', '_x_')}.{name}")

    def put(self, folder: str, name: str, state: models.State, metadata: dict[str, str] | None = None) -> str:
        """Saves a checkpoint among the host's models, and returns the name by which loaders know it."""
        path = self.base_directory / "models" / folder / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # an earlier model may still have this file mapped
        save_file({key: tensor.contiguous().cpu() for key, tensor in state.items()}, path, metadata)
        return path.name

    @torch.inference_mode()
    def load(self, name: str, state: models.State, weight_dtype: str = "default") -> Model:
        return self.nodes.UNETLoader().load_unet(self.put("diffusion_models", name, state), weight_dtype)[0]

    @torch.inference_mode()
    def load_causal(self, name: str, state: models.State) -> Model:
        """Loads a Wan text-to-video checkpoint as the causal model, which has the same weights."""
        return self.nodes.UNETLoader().load_unet(self.put("diffusion_models", name, state, CAUSAL), "default")[0]

    @torch.inference_mode()
    def with_lora(self, model: Model, name: str, state: models.State, strength: float = 1.0) -> Model:
        return self.nodes.LoraLoaderModelOnly().load_lora_model_only(model, self.put("loras", name, state), strength)[0]

    @torch.inference_mode()
    def node(self, node_id: str, model: Model, **inputs: Any) -> Any:
        """Runs a registered node on a model, with the schema's defaults for the required inputs not given."""
        node = self.nodes.NODE_CLASS_MAPPINGS[node_id]
        required = node.INPUT_TYPES().get("required", {})
        defaults = {name: _default(*declared) for name, declared in required.items()}
        run = node.execute if hasattr(node, "define_schema") else getattr(node(), node.FUNCTION)
        return run(**defaults | {"model": model} | inputs)[0]

    @torch.inference_mode()
    def sample(
        self,
        model: Model,
        size: Size = (128, 128, 21),
        steps: int = 2,
        cfg: float = 2.0,
        text: int = 16,
        batch: int = 1,
        latent: dict[str, Any] | None = None,
    ) -> Tensor:
        """Samples from fixed noise and random conditioning of `text` tokens, and returns the flattened latent."""
        generator = torch.Generator().manual_seed(0)
        positive, negative = (conditioning(model, text, generator) for _ in range(2))
        latent = latent or self.empty_latent(model, size, batch)
        (result,) = self.nodes.KSampler().sample(model, 1, steps, cfg, "euler", "simple", positive, negative, latent)
        samples = result["samples"]
        return torch.cat([part.flatten() for part in samples.unbind()]) if samples.is_nested else samples.flatten()

    @torch.inference_mode()
    def sample_causal(self, model: Model, size: Size, steps: int = 2, text: int = 16, chunk_frames: int = 1) -> Tensor:
        """Samples causal Wan with the host's own sampler: `steps + 1` forwards for each chunk of latent frames."""
        import comfy.sample
        import comfy.samplers

        prompt = conditioning(model, text, torch.Generator().manual_seed(0))
        latent = self.empty_latent(model, size)["samples"]
        sampler = comfy.samplers.ksampler("ar_video", {"num_frame_per_block": chunk_frames})
        sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
        noise = comfy.sample.prepare_noise(latent, 1)
        return comfy.sample.sample_custom(
            model, noise, 1.0, sampler, sigmas, prompt, prompt, latent, disable_pbar=True, seed=1
        ).flatten()

    def empty_latent(self, model: Model, size: Size, batch: int = 1) -> dict[str, Any]:
        width, height, frames = size
        if _is_h3(model):
            from comfy_extras.nodes_minimax_h3 import EmptyMiniMaxH3LatentAV

            if batch != 1:
                raise ValueError("H3 has no batch axis")
            return EmptyMiniMaxH3LatentAV.execute(width, height, frames)[0]
        channels = model.model.latent_format.latent_channels
        stride = 16 if channels == 48 else 8
        return {"samples": torch.zeros(batch, channels, (frames - 1) // 4 + 1, height // stride, width // stride)}


def _boot(path: Path, base_directory: Path) -> ModuleType:
    """The steps of ComfyUI's main.py that matter to sampling, in its order. Returns its `nodes` module."""
    sys.path.insert(0, str(path))
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    args.cuda_malloc = not args.cpu and torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    args.base_directory = str(base_directory)
    dynamic = not args.cpu and os.environ.get("THYME_CLASSIC_VRAM") != "1"
    args.disable_dynamic_vram = not dynamic
    if dynamic:
        import comfy_aimdo.control

        comfy_aimdo.control.init()

    import comfy.memory_management
    import comfy.model_patcher
    import comfy.ops
    import comfy.utils
    import nodes

    comfy.utils.PROGRESS_BAR_ENABLED = False
    if dynamic and comfy_aimdo.control.init_devices([(0, 0)]):
        comfy_aimdo.control.set_log_info()  # or it calls into Python at each allocation
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True
    if not args.cpu:
        # On Hopper a process's first attention takes cuDNN, whatever is asked. In a workflow it is a text encoder's.
        x = torch.zeros(1, 2, 1024, 128, device="cuda", dtype=torch.float16)
        comfy.ops.scaled_dot_product_attention(x, x, x)
    return nodes


def _default(kind: str | list[str], options: dict[str, Any] | None = None) -> Any:
    options = options or {}
    choices = kind if isinstance(kind, list) else options.get("options", [None])
    return options.get("default", choices[0])


def _is_h3(model: Model) -> bool:
    return type(model.model).__name__ == "MiniMaxH3"


def conditioning(model: Model, tokens: int, generator: torch.Generator) -> list[list[Any]]:
    from comfy.clip_vision import Output

    width = models.H3_TEXT_WIDTH if _is_h3(model) else models.WAN_TEXT_WIDTH
    text = torch.randn(1, tokens, width, generator=generator)
    if getattr(model.model.diffusion_model, "img_emb", None) is None:
        return [[text, {}]]
    image = Output()
    image["penultimate_hidden_states"] = torch.randn(1, 257, models.WAN_IMAGE_WIDTH, generator=generator)
    return [[text, {"clip_vision_output": image}]]
