"""Generated checkpoints in GGUF and W4A8, and adapters other than plain LoRAs."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import models
from .host import Host, Model
from .models import State


@torch.inference_mode()
def load_gguf(host: Host, name: str, state: State, format_of: Callable[[str], str]) -> Model:
    """Through ComfyUI-GGUF, which must be installed. `format_of` gives each block linear's, from its name."""
    import gguf

    path = host.base_directory / "models" / "diffusion_models" / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    writer, linears = gguf.GGUFWriter(path, "wan"), {f"{layer}.weight" for layer in models.block_linears(state)}
    for key, tensor in state.items():
        kind = gguf.GGMLQuantizationType[format_of(key) if key in linears else "F32"]
        if kind.name == "Q4_K":  # that package only reads it
            data = _q4_k(tensor.float()).cpu().numpy()
        else:
            data = gguf.quants.quantize(tensor.float().cpu().numpy(), kind)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return host.nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(path.name)[0]


def _q4_k(weight: Tensor) -> Tensor:
    """Each 32 channels get 16 levels from their least value to their largest, without any search."""
    blocks = weight.view(-1, 8, 32)
    low = blocks.amin(2).clamp(max=0)
    wanted = torch.stack([(blocks.amax(2) - low) / 15, -low], 1)
    factors = (wanted.amax(2, keepdim=True) / 63).half()
    small = (wanted / factors).round().clamp(1, 63).to(torch.uint8)
    scales, offsets = (factors.float() * small)[..., None].unbind(1)
    codes = ((blocks + offsets) / scales).round().clamp(0, 15).to(torch.uint8)
    first, last = small.split(4, 2)
    parts = factors.view(torch.uint8), first | last >> 4 << 6, last[:, 0] & 15 | last[:, 1] << 4
    nibbles = codes[:, 0::2] | codes[:, 1::2] << 4
    return torch.cat([part.flatten(1) for part in (*parts, nibbles)], 1).view(len(weight), -1)


def w4a8(state: State) -> State:
    """ComfyUI loads it from 0.33 on."""
    layers = models.block_linears(state)
    rounded = {f"{layer}.weight": state[f"{layer}.weight"].bfloat16() for layer in layers}
    return models.quantized(state | rounded, layers, {"format": "asym_w4a8_int8"}, "AsymW4A8Int8Layout")


def lokr(state: State, factor: int = 8, size: float = 0.4, only: str = "") -> State:
    """Two full matrices, whose Kronecker product is about `size` times the weight's norm."""
    generator, adapter = torch.Generator().manual_seed(2), {}
    for layer in (layer for layer in models.block_linears(state) if only in layer):
        outputs, inputs = state[f"{layer}.weight"].shape
        shapes = {"w1": (factor, factor), "w2": (outputs // factor, inputs // factor)}
        for (name, shape), spread in zip(shapes.items(), (1, size * inputs**-0.5), strict=True):
            values = torch.randn(shape, generator=generator, device="cpu") * spread
            adapter[f"diffusion_model.{layer}.lokr_{name}"] = values
    return adapter


def joined_lora(state: State, rank: int = 128, size: float = 0.4) -> State:
    """Shaped as H3's turbo LoRA: on `qkv_proj` it is one adapter each for Q, K and V, with blocks of zeros between."""
    lora = models.lora(state, rank, size)
    for key, up in models.lora(state, rank, size, "qkv_proj", seed=2).items():
        if key.endswith("lora_up.weight"):
            lora[key] = torch.block_diag(*up.chunk(3))
    joined = models.lora(state, 3 * rank, size, "qkv_proj", seed=3)
    return lora | {key: down for key, down in joined.items() if key.endswith("lora_down.weight")}
