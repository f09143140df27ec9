"""Random-weight models of many families, built from ComfyUI's own classes. Head sizes are the real ones.

Start the host first, as that puts ComfyUI on the path.
"""

# ruff: noqa: C408

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from .host import Host, Model, Size
from .models import State, random_weights

Conditioning = dict[str, Any]

_BLOCK = re.compile(r"(\w*blocks|layers|\w+_refiner)\.\d+\.")
_MAIN_BLOCK = re.compile(r"(\w*blocks|layers)\.(\d+)\.(.+)")
_DEPTHS = {"num_layers", "n_layers", "layers", "depth", "depth_single_blocks"}
_STAYS_IN_16_BITS = re.compile(r"_mod\.|modulation|to_gate_logits")


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")


@dataclass(frozen=True)
class Architecture:
    kind: str  # a class of comfy.supported_models
    config: dict[str, Any]
    text_width: int
    channels: int  # of the latent
    stride: int  # pixels to a latent's
    frame_stride: int | None  # None where the latent has no frames
    size: Size  # a small one, of some 300 tokens

    def but(self, text_width: int | None = None, **config: Any) -> "Architecture":
        return replace(self, config=self.config | config, text_width=text_width or self.text_width)

    def is_known(self) -> bool:
        """To this version of ComfyUI."""
        import comfy.supported_models

        return hasattr(comfy.supported_models, self.kind)

    def state(self, dtype: torch.dtype = torch.float32) -> State:
        """On torch's default device, and the same on every call."""
        spec = self._spec()
        spec.set_inference_dtype(torch.float32, None)
        with patch("comfy.memory_management.aimdo_enabled", False):  # with it, a linear has no weight until loaded
            network = spec.get_model({}, device=torch.device("meta")).diffusion_model
        gains = ("weight",) if self.kind == "Krea2" else ("weight", "norm.scale")  # Krea 2 adds the 1 itself
        weights = random_weights(network, lambda name, ndim: ndim == 1 and name.endswith(gains))
        return {name: values.to(dtype) for name, values in weights}

    def load(self, host: Host, name: str, state: State | None = None) -> Model:
        return self.load_file(host, host.put("diffusion_models", name, state or self.state()))

    @torch.inference_mode()
    def load_file(self, host: Host, file: str) -> Model:
        """Through the host's loader, which is told the configuration: it recognises only the published widths."""
        with (
            patch("comfy.model_detection.detect_unet_config", return_value=dict(self.config)),
            patch("comfy.model_detection.model_config_from_unet_config", return_value=self._spec()),
        ):
            return host.nodes.UNETLoader().load_unet(file, "default")[0]

    def load_deeper(self, host: Host, name: str, state: State, times: int) -> Model:
        """With so many times the main blocks, which share the file's bytes."""
        import comfy.utils

        def with_repeats(*args: Any, **kwargs: Any) -> Any:
            found, metadata = load(*args, **kwargs)
            blocks = {key: block for key in found if (block := _MAIN_BLOCK.fullmatch(key))}
            counts = Counter(owner for owner, _ in {block.group(1, 2) for block in blocks.values()})
            for (key, block), turn in product(blocks.items(), range(1, times)):
                found[f"{block[1]}.{int(block[2]) + turn * counts[block[1]]}.{block[3]}"] = found[key]
            return found, metadata

        load, depths = (
            comfy.utils.load_torch_file,
            {key: times * self.config[key] for key in _DEPTHS & self.config.keys()},
        )
        with patch("comfy.utils.load_torch_file", with_repeats):
            return self.but(**depths).load(host, name, state)

    def latent_shape(self, size: Size | None = None, batch: int = 1) -> tuple[int, ...]:
        width, height, frames = size or self.size
        time = () if self.frame_stride is None else ((frames - 1) // self.frame_stride + 1,)
        return batch, self.channels, *time, height // self.stride, width // self.stride

    def latent(self, size: Size | None = None, batch: int = 1) -> dict[str, Any]:
        from comfy.nested_tensor import NestedTensor

        samples = torch.zeros(self.latent_shape(size, batch))
        if self.kind == "LTXAV":  # about one latent of sound for each frame
            samples = NestedTensor((samples, torch.zeros(batch, 8, (size or self.size)[2] + 1, 16)))
        return {"samples": samples}

    @torch.inference_mode()
    def sample(
        self,
        host: Host,
        model: Model,
        conditioning: Conditioning | None = None,
        latent: dict[str, Any] | None = None,
        steps: int = 1,
        cfg: float = 1.0,
        text: int = 24,
    ) -> Tensor:
        """From fixed noise and a random prompt of `text` tokens. Gives the flattened latent."""
        options = {"pooled_output": noise(1, 768) if self.kind == "Flux" else None} | (conditioning or {})
        prompts = ([[sign * noise(1, text, self.text_width), options]] for sign in (1, -1))
        sampled = host.nodes.KSampler().sample(
            model, 1, steps, cfg, "euler", "simple", *prompts, latent or self.latent()
        )
        samples = sampled[0]["samples"]
        return torch.cat([part.flatten() for part in samples.unbind()]) if samples.is_nested else samples.flatten()

    def _spec(self) -> Any:
        import comfy.supported_models

        return getattr(comfy.supported_models, self.kind)(dict(self.config))


def block_linears(state: State) -> list[str]:
    """The layers that published INT8 checkpoints quantise."""
    weights = (name for name, tensor in state.items() if name.endswith(".weight") and tensor.ndim == 2)
    return [
        name.removesuffix(".weight") for name in weights if _BLOCK.match(name) and not _STAYS_IN_16_BITS.search(name)
    ]


def with_guides(
    architecture: Architecture, weights: Tensor | float, size: Size | None = None
) -> tuple[Conditioning, dict[str, Any]]:
    """LTX's conditioning and latent with one more frame as a guide, of one strength or of a mask's [height, width]."""
    from comfy.ldm.lightricks.symmetric_patchifier import SymmetricPatchifier, latent_to_pixel_coords
    from comfy.nested_tensor import NestedTensor

    video, audio = architecture.latent(size)["samples"].unbind()
    guide = noise(*video[:, :, :1].shape)
    positions = latent_to_pixel_coords(SymmetricPatchifier(1, start_end=True).patchify(guide)[1], (8, 32, 32), True)
    strength, mask = (1.0, weights[None, None, None]) if isinstance(weights, Tensor) else (weights, None)
    entry = {"strength": strength, "pixel_mask": mask, "latent_shape": [*guide.shape[2:]]}
    entries = [entry | {"pre_filter_count": guide[0, 0].numel()}]
    denoised = torch.cat([torch.ones_like(video[:, :1]), torch.full_like(guide[:, :1], max(1 - strength, 0))], 2)
    return {"keyframe_idxs": positions, "guide_attention_entries": entries}, {
        "samples": NestedTensor((torch.cat([video, guide], 2), audio)),
        "noise_mask": NestedTensor((denoised, torch.ones_like(audio))),
    }


def with_control(architecture: Architecture, size: Size | None = None) -> Conditioning:
    """VACE's control video, or Animate 2's pose video and reference."""
    _, _, frames, *area = architecture.latent_shape(size)
    if architecture.kind == "WAN21_Vace":
        video, mask = (noise(1, channels, frames, *area) for channels in (32, 64))
        return {"vace_frames": [video], "vace_mask": [mask], "vace_strength": [1.0]}
    from comfy.clip_vision import Output

    image = Output()
    image["penultimate_hidden_states"] = noise(1, 257, 1280)
    return {"pose_video_latent": noise(1, 16, frames - 1, *area), "clip_vision_output": image}


# fmt: off
_FLUX = dict(hidden_size=256, num_heads=2, depth=2, depth_single_blocks=2, context_in_dim=256, guidance_embed=True,
             yak_mlp=False, txt_norm=False)
_WAN = dict(image_model="wan2.1", dim=256, ffn_dim=256, num_heads=2, num_layers=2, out_dim=16, patch_size=(1, 2, 2))

FLUX = Architecture("Flux", _FLUX | dict(
    image_model="flux", axes_dim=[16, 56, 56], mlp_ratio=4.0, theta=10000, in_channels=16, out_channels=16,
    qkv_bias=True, txt_ids_dims=[], patch_size=2, vec_in_dim=768,
), 256, 16, 8, None, (256, 288, 1))
FLUX2 = Architecture("Flux2", _FLUX | dict(
    image_model="flux2", axes_dim=[32] * 4, mlp_ratio=3.0, theta=2000, in_channels=128, out_channels=128,
    global_modulation=True, mlp_silu_act=True, qkv_bias=False, ops_bias=False, default_ref_method="index",
    ref_index_scale=10.0, txt_ids_dims=[3], patch_size=1, vec_in_dim=None,
), 256, 128, 16, None, (256, 288, 1))
KREA2 = Architecture("Krea2", dict(
    image_model="krea2", features=512, channels=16, patch=2, layers=2, heads=4, kvheads=2, txtlayers=12, txtdim=256,
    txtheads=2, txtkvheads=2, multiplier=3,
), 12 * 256, 16, 8, 4, (256, 288, 1))
QWEN_IMAGE = Architecture("QwenImage", dict(
    image_model="qwen_image", in_channels=64, num_layers=2, num_attention_heads=2, joint_attention_dim=256,
), 256, 16, 8, 4, (256, 288, 1))
Z_IMAGE = Architecture("ZImage", dict(
    image_model="lumina2", patch_size=2, in_channels=16, cap_feat_dim=256, n_layers=2, n_refiner_layers=1, qk_norm=True,
    dim=256, n_heads=2, n_kv_heads=2, axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], rope_theta=256.0,
    ffn_dim_multiplier=8 / 3, z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32,
), 256, 16, 8, None, (256, 288, 1))
LTX2 = Architecture("LTXAV", dict(
    image_model="ltxav", num_layers=2, attention_head_dim=128, num_attention_heads=2, cross_attention_dim=256,
    caption_channels=256, audio_attention_head_dim=64, audio_num_attention_heads=4, audio_cross_attention_dim=256,
    rope_type="split", connector_num_attention_heads=2, connector_num_layers=1, use_middle_indices_grid=True,
    causal_temporal_positioning=True,
), 512, 128, 32, 8, (256, 288, 25))
LTX2_3 = LTX2.but(
    apply_gated_attention=True, cross_attention_adaln=True, audio_num_attention_heads=8, audio_cross_attention_dim=512
)
VACE = Architecture(
    "WAN21_Vace", _WAN | dict(model_type="vace", vace_layers=2, vace_in_dim=96), 4096, 16, 8, 4, (128, 160, 13)
)
ANIMATE2 = Architecture("WAN_Animate2", _WAN | dict(model_type="animate2", in_dim=36), 4096, 16, 8, 4, (128, 160, 13))
# fmt: on
