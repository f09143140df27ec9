"""Random-weight Wan and MiniMax H3 checkpoints, of any width, that ComfyUI's own loader accepts.

Weights are float32, on torch's default device, and the same on every call.
"""

import json
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

State = dict[str, Tensor]

HEAD_SIZE = 128
WAN_TEXT_WIDTH = 4096
WAN_IMAGE_WIDTH = 1280
H3_TEXT_WIDTH = 64
CONVROT_GROUP = 256


class _Weights:
    def __init__(self, seed: int) -> None:
        self.state: State = {}
        self._generator = torch.Generator(torch.get_default_device()).manual_seed(seed)

    def normal(self, name: str, *shape: int, std: float, mean: float = 0.0) -> None:
        self.state[name] = torch.empty(shape).normal_(mean, std, generator=self._generator)

    def linear(self, name: str, inputs: int, outputs: int, *, bias: bool = True) -> None:
        self.normal(f"{name}.weight", outputs, inputs, std=inputs**-0.5)
        if bias:
            self.normal(f"{name}.bias", outputs, std=0.02)

    def norm(self, name: str, width: int, *, bias: bool = False) -> None:
        self.normal(f"{name}.weight", width, std=0.1, mean=1.0)
        if bias:
            self.normal(f"{name}.bias", width, std=0.02)


def wan(
    dim: int = 256, ffn: int = 512, layers: int = 2, in_dim: int = 16, out_dim: int = 16, *, i2v: bool = False
) -> State:
    """Wan 2.1 text-to-video, unless the channel counts and `i2v` make it another variant."""
    weights = _Weights(seed=0)
    weights.normal("patch_embedding.weight", dim, in_dim, 1, 2, 2, std=(4 * in_dim) ** -0.5)
    weights.normal("patch_embedding.bias", dim, std=0.02)
    weights.linear("text_embedding.0", WAN_TEXT_WIDTH, dim)
    weights.linear("text_embedding.2", dim, dim)
    weights.linear("time_embedding.0", 256, dim)
    weights.linear("time_embedding.2", dim, dim)
    weights.linear("time_projection.1", dim, 6 * dim)
    for index in range(layers):
        _wan_block(weights, f"blocks.{index}", dim, ffn, i2v)
    if i2v:
        weights.norm("img_emb.proj.0", WAN_IMAGE_WIDTH, bias=True)
        weights.linear("img_emb.proj.1", WAN_IMAGE_WIDTH, WAN_IMAGE_WIDTH)
        weights.linear("img_emb.proj.3", WAN_IMAGE_WIDTH, dim)
        weights.norm("img_emb.proj.4", dim, bias=True)
    weights.linear("head.head", dim, 4 * out_dim)
    weights.normal("head.modulation", 1, 2, dim, std=0.1)
    return weights.state


def wan_i2v(dim: int = 256, ffn: int = 512, layers: int = 2) -> State:
    """Wan 2.1 image-to-video, whose cross-attention also reads CLIP image tokens."""
    return wan(dim, ffn, layers, in_dim=36, i2v=True)


def wan_5b(dim: int = 256, ffn: int = 512, layers: int = 2) -> State:
    """Wan 2.2 TI2V, with its 48-channel latent."""
    return wan(dim, ffn, layers, in_dim=48, out_dim=48)


def _wan_block(weights: _Weights, block: str, dim: int, ffn: int, i2v: bool) -> None:
    for attention in (f"{block}.self_attn", f"{block}.cross_attn"):
        for projection in "qkvo":
            weights.linear(f"{attention}.{projection}", dim, dim)
        weights.norm(f"{attention}.norm_q", dim)
        weights.norm(f"{attention}.norm_k", dim)
    if i2v:
        weights.linear(f"{block}.cross_attn.k_img", dim, dim)
        weights.linear(f"{block}.cross_attn.v_img", dim, dim)
        weights.norm(f"{block}.cross_attn.norm_k_img", dim)
    weights.norm(f"{block}.norm3", dim, bias=True)
    weights.linear(f"{block}.ffn.0", dim, ffn)
    weights.linear(f"{block}.ffn.2", ffn, dim)
    weights.normal(f"{block}.modulation", 1, 6, dim, std=0.3)


def h3(hidden: int = 256, heads: int = 4, ffn: int = 512, layers: int = 2, time_dim: int = 64) -> State:
    weights = _Weights(seed=0)
    weights.linear("video_patch_proj", 96, hidden)
    weights.linear("audio_patch_proj", 32, hidden)
    weights.linear("condition_proj", H3_TEXT_WIDTH, hidden)
    weights.linear("time_embedder.proj_in", 256, hidden)
    weights.linear("time_embedder.proj_out", hidden, time_dim)
    weights.state["rope.inv_freq"] = 10000.0 ** (-torch.arange(16) / 16)
    _h3_block(weights, "token_refiner.blocks.0", hidden, heads, ffn)
    weights.norm("token_refiner.final_norm", hidden)
    for index in range(layers):
        _h3_block(weights, f"blocks.{index}", hidden, heads, ffn)
        weights.linear(f"blocks.{index}.adaln_proj.linear", time_dim, 18 * hidden)
    weights.norm("final_layer.norm", hidden)
    weights.linear("final_layer.adaln_proj.linear", time_dim, 2 * hidden)
    weights.linear("final_layer.video_out", hidden, 96)
    weights.linear("final_layer.audio_out", hidden, 32)
    return weights.state


def _h3_block(weights: _Weights, block: str, hidden: int, heads: int, ffn: int) -> None:
    weights.norm(f"{block}.norm1", hidden)
    weights.norm(f"{block}.norm2", hidden)
    weights.linear(f"{block}.attn.qkv_proj", hidden, 3 * heads * HEAD_SIZE, bias=False)
    weights.linear(f"{block}.attn.out_proj", heads * HEAD_SIZE, hidden, bias=False)
    weights.norm(f"{block}.attn.q_norm", HEAD_SIZE)
    weights.norm(f"{block}.attn.k_norm", HEAD_SIZE)
    weights.linear(f"{block}.mlp.fc1", hidden, 2 * ffn, bias=False)
    weights.linear(f"{block}.mlp.fc2", ffn, hidden, bias=False)


def random_weights(network: torch.nn.Module, mean_of: Callable[[str, int], float]) -> Iterator[tuple[str, Tensor]]:
    """Products keep their input's size. Any other tensor lies near the mean for its name and number of dimensions."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    for name, tensor in network.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if name.endswith("weight") and values.ndim > 1:
            yield name, values.mul_(values[0].numel() ** -0.5)
        else:
            yield name, values / 10 + mean_of(name, values.ndim)


def cast(state: State, dtype: torch.dtype) -> State:
    """The checkpoint in another type. RoPE's frequencies stay float32, as in the published files."""
    return {name: tensor if name.endswith("inv_freq") else tensor.to(dtype) for name, tensor in state.items()}


def block_linears(state: State) -> list[str]:
    """The layers that published INT8 checkpoints quantise."""
    return [
        name.removesuffix(".weight")
        for name, tensor in state.items()
        if name.startswith("blocks.") and name.endswith(".weight") and tensor.ndim == 2 and "adaln" not in name
    ]


def int8_convrot(state: State, layers: list[str] | None = None) -> State:
    """The checkpoint in ComfyUI's ConvRot INT8 format."""
    options = {"convrot": True, "convrot_groupsize": CONVROT_GROUP}
    marker = {"format": "int8_tensorwise"} | options
    return quantized(state, layers or block_linears(state), marker, "TensorWiseINT8Layout", per_channel=True, **options)


def quantized(state: State, layers: list[str], marker: dict[str, object], layout: str, **options: object) -> State:
    """By kitchen, so that it owes nothing to our code. `marker` tells ComfyUI each layer's format."""
    from comfy_kitchen.tensor import QuantizedTensor

    converted = dict(state)
    for layer in layers:
        weight = QuantizedTensor.from_float(state[f"{layer}.weight"], layout, **options)
        converted.update(weight.state_dict(f"{layer}.weight"))
        converted[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return converted


def scaled_fp8(state: State, layers: list[str] | None = None, *, matmul: bool = True) -> State:
    """The checkpoint in scaled FP8. A marker of two elements tells ComfyUI to multiply in 16 bits."""
    kind = torch.float8_e4m3fn
    converted = state | {"scaled_fp8": torch.zeros(1 if matmul else 2, dtype=kind)}
    for layer in layers or block_linears(state):
        weight = state[f"{layer}.weight"].float()
        converted[f"{layer}.scale_weight"] = scale = weight.abs().max() / torch.finfo(kind).max
        converted[f"{layer}.weight"] = (weight / scale).to(kind)
    return converted


def lora(
    state: State, rank: int = 4, size: float = 0.4, only: str = "", seed: int = 1, layers: list[str] | None = None
) -> State:
    """A LoRA whose change is about `size` times the weight's norm, on the block linears whose name holds `only`."""
    weights = _Weights(seed)
    for layer in layers or block_linears(state):
        if only in layer:
            outputs, inputs = state[f"{layer}.weight"].shape
            weights.normal(f"diffusion_model.{layer}.lora_down.weight", rank, inputs, std=inputs**-0.5)
            weights.normal(f"diffusion_model.{layer}.lora_up.weight", outputs, rank, std=size * rank**-0.5)
    return weights.state


def with_loud_video(state: State, gain: float) -> State:
    """An H3 checkpoint whose video tokens enter attention, and so have values, `gain` times as large as the others."""
    planted = dict(state)
    for name, bias in state.items():
        if re.fullmatch(r"blocks\.\d+\.adaln_proj\.linear\.bias", name):
            planted[name] = bias.clone()
            planted[name].view(3, 6, -1)[0, 1] += gain - 1  # by kind of token, and then shift, scale and so on
    return planted


def with_outliers(state: State, block: int) -> State:
    """The checkpoint with 16 channels a head of one block's Q made huge, and K's made zero.

    Exact attention ignores them, but they leave 8-bit Q no range for the other channels.
    """
    planted = dict(state)
    for name, gains in state.items():
        if norm := re.fullmatch(rf"blocks\.{block}\.(?:self_attn\.norm_|attn\.)([qk])(?:_norm)?\.weight", name):
            planted[name] = gains.clone()
            planted[name].view(-1, HEAD_SIZE)[:, -16:] = 8000 if norm[1] == "q" else 0
    return planted
