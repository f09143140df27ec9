"""Saves real Q, K and V from public models, for the `--activations` of `bench_attention` and `bench_sparse`.

It downloads the models from Hugging Face. From a picture, one head from each of ten layers of DINOv2 and of SmolLM2 is
kept, in under 3 MB. From a clip, every fourth head of some layers of V-JEPA 2 is, in 13 MB a layer.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from transformers import AttentionInterface, AutoImageProcessor, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harness import ROOT
from harness.compare import exact_attention
from harness.measure import DEVICE

from .video_model import last_hidden_state

VISION, LANGUAGE = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS_KEPT = 10
TEXT_TOKENS = 448


def capture(repository: str, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Q, K and V as attention receives them, each [1, tokens, heads, dim], where every head is from another layer."""
    layers: list[list[Tensor]] = []

    def record(module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        head = len(layers) % q.shape[1]
        key_head = head * k.shape[1] // q.shape[1]
        layers.append([q[:, head], k[:, key_head], v[:, key_head]])
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("recorded", record)
    with torch.inference_mode():
        AutoModel.from_pretrained(repository, attn_implementation="recorded", dtype=torch.float32)(**inputs)
    kept = torch.linspace(0, len(layers) - 1, LAYERS_KEPT).round().int().tolist()
    return [torch.stack([layers[index][part] for index in kept], dim=2).half() for part in range(3)]


def from_picture(picture: Path) -> dict[str, list[Tensor]]:
    image = AutoImageProcessor.from_pretrained(VISION)(Image.open(picture).convert("RGB"), return_tensors="pt")
    prose = " ".join((ROOT / "LICENSE").read_text("utf-8").split())
    text = AutoTokenizer.from_pretrained(LANGUAGE)(prose, truncation=True, max_length=TEXT_TOKENS, return_tensors="pt")
    return {"dinov2": capture(VISION, image), "smollm2": capture(LANGUAGE, text)}


def from_clip(clip: Path, layers: list[int]) -> dict[str, list[Tensor]]:
    captured = {}

    def record(layer: int, *tensors: Tensor) -> Tensor:
        if layer in layers:
            captured[f"{clip.stem.replace('.', '-')}-layer{layer}"] = [x[:, :, ::4].contiguous().cpu() for x in tensors]
        return exact_attention(*tensors[:3])

    last_hidden_state(clip, record, DEVICE)
    return captured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "image", type=Path, help="a picture, such as ComfyUI's input/example.png, or with --layers a clip"
    )
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    parser.add_argument("--layers", type=int, nargs="+", choices=range(24), metavar="LAYER", help="of V-JEPA 2")
    options = parser.parse_args()
    captured = from_clip(options.image, options.layers) if options.layers else from_picture(options.image)
    tensors = {f"{model}.{part}": t for model, qkv in captured.items() for part, t in zip("qkv", qkv, strict=True)}
    save_file(tensors, options.out)
    print(f"Wrote {options.out}: {options.out.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
