"""SageAttention's flavours on the CPU: their names, arguments, checks, layouts and faults, in plain PyTorch."""

from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F

# Slot i of each 16 holds this token.
SHUFFLE = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
SHORT_SUM = "qk_int8_sv_f8_accum_f16_fuse_v_scale_attn_inst_buf"
LONG_SUM = "qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf"
FP16 = "qk_int8_sv_f16_accum_f32_attn"


def blocks(count, size):
    return -(-count // size)


def check_loadable(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1
        assert all(offset % 16 == 0 for offset in (x.data_ptr(), *(s * x.element_size() for s in x.stride()[:-1])))


def quantize(x, codes, scales, group, padded_to):
    batch, tokens, heads, _ = x.shape
    assert (codes.dtype, codes.shape, codes.is_contiguous()) == (torch.int8, x.shape, True)
    assert (scales.dtype, scales.is_contiguous()) == (torch.float32, True)
    assert scales.shape == (batch, heads, blocks(tokens, padded_to) * padded_to // group)
    scales.fill_(1e-7 / 127)
    for index, (part, target) in enumerate(zip(x.split(group, 1), codes.split(group, 1), strict=True)):
        scales[..., index] = part.abs().amax((1, 3)).clamp(min=1e-7) / 127
        target.copy_((part / scales[:, None, :, index, None]).round())


def quant_per_warp_int8_cuda(x, codes, scales, block, warp_block, layout, /):
    assert (block in (64, 128), warp_block in (16, 32), layout) == (True, True, 0)
    check_loadable(x)
    quantize(x.float(), codes, scales, warp_block, block)


def quant_per_block_int8_fuse_sub_mean_cuda(x, mean, codes, scales, block, layout, /):
    assert (block in (64, 128), layout) == (True, 0)
    assert (mean.dtype, mean.shape, mean.is_contiguous()) == (x.dtype, x[:, 0].shape, True)
    check_loadable(x, mean)
    quantize(x.float() - mean[:, None], codes, scales, block, block)


def transpose_pad_permute_cuda(v, out, layout, /):
    batch, tokens, heads, dim = v.shape
    assert (layout, out.dtype, out.is_contiguous()) == (0, v.dtype, True)
    assert out.shape == (batch, dim, heads, blocks(tokens, 64) * 64)
    check_loadable(v)
    out.copy_(F.pad(v.transpose(1, 3), (0, -tokens % 64)).unflatten(3, (-1, 16))[..., SHUFFLE].flatten(3))


def scale_fuse_quant_cuda(v, codes, scales, tokens, peak, layout, /):
    assert (layout, codes.shape, v.shape[3]) == (0, v.shape, blocks(tokens, 64) * 64)
    assert all(x.is_contiguous() for x in (v, codes, scales))
    largest = v.float().abs().amax(3, keepdim=True)
    scales.copy_(largest[..., 0].mT / peak)
    codes.copy_(v * (peak / largest))  # NaN for a channel of zeros, as in the real one


def weighted_values(q, k, v, padding=0, padding_score=0.0):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = F.pad(torch.einsum("bqhd,bkhd->bhqk", q, k), (0, padding), value=padding_score)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v)


def main_loop(query_group, query_block, key_block, fp8_peak):
    def run(q, k, v, out, q_scales, k_scales, *rest):
        *v_scales, layout, causal, granularity, scale, log_sum = rest
        (batch, queries, heads, _), (_, keys, key_heads, dim) = q.shape, k.shape
        assert (layout, causal, granularity, log_sum, len(v_scales)) == (0, 0, 2, 0, bool(fp8_peak))
        assert (q.dtype, k.dtype, out.shape, scale > 0) == (torch.int8, torch.int8, q.shape, True)
        assert q_scales.shape == (batch, heads, blocks(queries, query_block) * query_block // query_group)
        assert k_scales.shape == (batch, key_heads, blocks(keys, key_block))
        assert all(x.is_contiguous() for x in (q, k, q_scales, k_scales, *v_scales))
        assert (q_scales >= 0).all()
        q = q * q_scales.mT[:, torch.arange(queries) // query_group, :, None] * scale
        k = k * k_scales.mT[:, torch.arange(keys) // key_block, :, None]
        padding = -keys % key_block
        if fp8_peak:
            assert (v.dtype, v.shape[:3], v.is_contiguous()) == (torch.float8_e4m3fn, (batch, dim, key_heads), True)
            assert (v.shape[3] >= keys + padding, v_scales[0].shape) == (True, (batch, key_heads, dim))
            assert not (v.float().abs() > fp8_peak).any()
            v = v.float().unflatten(3, (-1, 16))[..., torch.tensor(SHUFFLE).argsort()].flatten(3)
            v = v.transpose(1, 3)[:, : keys + padding] * v_scales[0][:, None]
        else:
            assert (v.dtype, v.shape) == (torch.float16, k.shape)
            check_loadable(v)
            v = F.pad(v.float(), (0, 0, 0, 0, 0, padding), value=torch.nan if keys < key_block else 0.0)
        out.copy_(weighted_values(q, k, v, padding, -torch.inf))

    return run


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **_):
    """Version 1: it writes into K, its padding keys score 0, and it sums 64 values in FP16."""
    assert (tensor_layout, is_causal) == ("NHD", False)
    assert q.dtype == k.dtype == v.dtype
    assert q.stride(3) == k.stride(3) == v.stride(3) == 1
    k -= k.mean(1, keepdim=True)
    padding = -k.shape[1] % 64
    v = F.pad((v.half() * 64).float() / 64, (0, 0, 0, 0, 0, padding))
    return weighted_values(q.float() * sm_scale, k.float(), v, padding).to(q.dtype)


QUANTIZERS = (
    quant_per_warp_int8_cuda,
    quant_per_block_int8_fuse_sub_mean_cuda,
    transpose_pad_permute_cuda,
    scale_fuse_quant_cuda,
)
EXTENSIONS = {
    "_fused": {function.__name__: function for function in QUANTIZERS},
    "_qattn_sm80": {FP16: main_loop(32, 128, 64, None)},
    "_qattn_sm89": {SHORT_SUM: main_loop(32, 128, 64, 2.25), LONG_SUM: main_loop(32, 128, 64, 448)},
    "_qattn_sm90": {LONG_SUM: main_loop(16, 64, 128, 448)},
}


def build(flavour, calls):
    """The modules, and the torch.ops namespaces, of "triton", "source" or "stable-abi". Calls are noted in `calls`."""

    def noted(name, function):
        def call(*args, **kwargs):
            calls.append(name)
            return function(*args, **kwargs)

        return call

    modules, namespaces = {"sageattention": ModuleType("sageattention")}, {}
    modules["sageattention"].sageattn = noted("sageattn", sageattn)
    for extension, kernels in EXTENSIONS.items() if flavour != "triton" else ():
        module = modules[f"sageattention.{extension}"] = ModuleType(f"sageattention.{extension}")
        namespace = namespaces[f"sageattention{extension}"] = SimpleNamespace()
        for name, function in kernels.items():
            setattr(namespace if flavour == "stable-abi" else module, name, noted(f"{extension}.{name}", function))
    return modules, namespaces
