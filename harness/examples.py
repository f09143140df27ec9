"""Makes the example workflows small enough for a CPU: generated files under the published names, and short prompts.

Start the host first, as some of the files are made with its classes.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file

from . import ROOT, families, models, small_codecs, small_loaders, wrapper
from .template import Prompt

FOLDER = ROOT / "workflows"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
IN_WRAPPER = "Wan 2.1 14B in WanVideoWrapper"

_SMALL_INPUTS = {
    "width": 64,
    "height": 64,
    "megapixels": 0.01,
    "length": 5,
    "num_frames": 5,
    "frames_number": 5,
    "steps": 4,
    "base_precision": "fp32",  # a CPU is slow in 16 bits
    "sigmas": "0.9, 0.5, 0",
}
_WRAPPER_TEXT_ENCODER = "WanVideoTextEncodeCached"
_LTX_VAE = {
    "dims": 3,
    "latent_channels": 128,
    "blocks": [["compress_all", 1]] * 3 + [["res_x", 1]],
    "encoder_base_channels": 16,
    "decoder_base_channels": 16,
    "norm_layer": "pixel_norm",
    "patch_size": 4,
    "latent_log_var": "uniform",
    "spatial_padding_mode": "zeros",
}
_LTX_UPSCALER = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1, "dims": 3}


def read(name: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


def files_of(name: str) -> list[dict[str, str]]:
    """The name, directory and URL of each file that an example offers to download."""
    return [file for node in read(name)["nodes"] for file in node["properties"].get("models", [])]


def furnish(base: Path) -> None:
    """Puts all that the examples need in a server's base directory."""
    packs = base / "custom_nodes"
    for folder in (packs, base / "input"):
        folder.mkdir()
    Image.radial_gradient("L").save(base / "input" / "example.png")
    (packs / "small_loaders.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nfrom harness.small_loaders import NODE_CLASS_MAPPINGS\n",
        "utf-8",
    )
    if checkout := wrapper.checkout():
        shutil.copytree(checkout, packs / "wrapper", ignore=shutil.ignore_patterns(".*"))
    names = [name for name in NAMES if checkout or name != IN_WRAPPER]
    for folder, file in {(each["directory"], each["name"]) for name in names for each in files_of(name)}:
        path = base / "models" / folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        state, config = ({}, None) if folder in ("vae", "text_encoders") else _small_file(folder, file)
        save_file(state, path, config and {"config": json.dumps(config)})


def shrink(prompt: Prompt) -> None:
    for node in prompt.values():
        kind, inputs = node["class_type"], node["inputs"]
        file = next(iter(inputs.values()), None) if "Loader" in kind else None
        if kind == _WRAPPER_TEXT_ENCODER:
            node.update(class_type="SmallWrapperText", inputs={})
        elif kind in ("VAELoader", "UNETLoader") and file in small_loaders.VAES | small_loaders.TRANSFORMERS:
            node.update(class_type="SmallLoader", inputs={"name": file})
        elif kind != "CheckpointLoaderSimple" and file in small_codecs.CODECS:
            node.update(class_type="SmallCodec", inputs={"name": file})
        typed = (name for name, value in inputs.items() if not isinstance(value, list))  # a list is a link
        inputs |= {name: _SMALL_INPUTS[name] for name in typed if name in _SMALL_INPUTS}
        if kind == "WanVideoSampler":
            inputs["steps"] = 2  # its smallest model has 30 blocks


def _small_file(folder: str, file: str) -> tuple[models.State, dict[str, Any] | None]:
    """The weights, in the published file's format, and the configuration that its metadata holds."""
    import comfy.ops
    from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    if folder == "latent_upscale_models":
        return _random(LatentUpsampler.from_config(_LTX_UPSCALER, comfy.ops.disable_weight_init)), _LTX_UPSCALER
    state = _transformer(file.lower())
    layers = families.block_linears(state)
    if folder == "loras":
        return models.lora(state, layers=layers), None
    if "int8_convrot" in file:
        return models.int8_convrot(state), None
    if folder == "checkpoints":
        parts = {"model.diffusion_model": models.scaled_fp8(state, layers), "vae": _random(VideoVAE(config=_LTX_VAE))}
        joined = {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}
        return joined, {"transformer": families.LTX2_3.config, "vae": _LTX_VAE}
    if "scaled" in file:
        return models.scaled_fp8(state), None
    return models.cast(state, torch.float16 if "fp16" in file else torch.float8_e4m3fn), None


def _transformer(file: str) -> models.State:
    makers = {
        "minimax_h3": models.h3,
        "wan2.2_i2v": lambda: models.wan(in_dim=36),
        "wan2.2_ti2v": models.wan_5b,
        "ltx": families.LTX2_3.state,
        "qwen": families.QWEN_IMAGE.state,
        "t2v": lambda: models.wan(wrapper.SMALL_WIDTH, layers=wrapper.SMALL_BLOCKS),
    }
    return next(make for part, make in makers.items() if part in file)()


def _random(network: torch.nn.Module) -> models.State:
    return dict(models.random_weights(network, lambda *_: 0.5))
