"""Saves real Q, K and V from two small public models, for `bench_attention --activations`.

It downloads the models from Hugging Face. One head from each of ten layers is kept, which makes a file under 3 MB.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="a picture for DINOv2, such as ComfyUI's input/example.png")
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    options = parser.parse_args()
    image = AutoImageProcessor.from_pretrained(VISION)(Image.open(options.image).convert("RGB"), return_tensors="pt")
    prose = " ".join((ROOT / "LICENSE").read_text("utf-8").split())
    text = AutoTokenizer.from_pretrained(LANGUAGE)(prose, truncation=True, max_length=TEXT_TOKENS, return_tensors="pt")
    captured = {"dinov2": capture(VISION, image), "smollm2": capture(LANGUAGE, text)}
    tensors = {f"{model}.{part}": t for model, qkv in captured.items() for part, t in zip("qkv", qkv, strict=True)}
    save_file(tensors, options.out)
    print(f"Wrote {options.out}: {options.out.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
