import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F

from comfy_thyme.kernels import attention
from comfy_thyme.kernels.attention import norm_rope_kernel, statistics
from comfy_thyme.kernels.attention.backend import Sample
from comfy_thyme.kernels.attention.norm_rope import NO_NORM_ROPE, NormRope, rope_table
from harness.compare import relative_error

DTYPES = [torch.bfloat16, torch.float16]
LENGTHS = [1, 31, 32, 33, 127, 128, 129, 37810]


def projection_and_norm_rope(model, tokens, dtype, device, batch=1, heads=3):
    """Q, K and V as views of one projection's output."""
    generator = torch.Generator(device).manual_seed(tokens)

    def gaussian(*shape):
        return torch.randn(shape, generator=generator, device=device)

    angles = gaussian(batch, tokens, 48 if model == "h3" else 64) * 3
    rope = rope_table(angles)
    if model == "h3":
        norm_rope = NormRope((1 + gaussian(128) / 8).to(dtype), 1e-5, rope.to(dtype), split_half=True)
    elif model == "qwen":
        norm_rope = NormRope((1 + gaussian(128) / 8).to(dtype), 1e-6, rope)
    elif model == "ltx":
        each_heads = rope_table(gaussian(batch, tokens, heads, 64) * 3).to(dtype)
        norm_rope = NormRope((1 + gaussian(heads, 128) / 8).to(dtype), 1e-5, each_heads, split_half=True)
    else:
        norm_rope = NormRope((1 + gaussian(heads, 128) / 8).to(dtype), 1e-6, rope)
    return (gaussian(batch, tokens, 3, heads, 128) * 3).to(dtype).unbind(2), norm_rope


def test_the_unfused_steps_are_the_hosts():
    (q, k, _), norm_rope = projection_and_norm_rope("h3", 20, torch.float32, "cpu")
    arguments = norm_rope.rope[:, :, None], norm_rope.weight, norm_rope.weight
    expected = comfy_kitchen.rms_rope_split_half(q, k, *arguments, epsilon=norm_rope.eps, rot_dim=96)[0]
    torch.testing.assert_close(norm_rope.apply(q), expected)
    (q, _, _), norm_rope = projection_and_norm_rope("wan", 20, torch.float32, "cpu")
    normed = F.rms_norm(q.flatten(2), (384,), norm_rope.weight.flatten(), norm_rope.eps).view(q.shape)
    torch.testing.assert_close(norm_rope.apply(q), comfy_kitchen.apply_rope1(normed, norm_rope.rope[:, :, None]))


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["h3", "wan", "qwen", "ltx"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_norm_and_rope_match_pytorch(model, dtype):
    (q, _, _), norm_rope = projection_and_norm_rope(model, 333, dtype, "cuda", batch=2, heads=11)
    assert relative_error(norm_rope_kernel.apply(q, norm_rope), norm_rope.apply(q)) < 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["h3", "wan", "qwen", "ltx"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", LENGTHS)
def test_fused_codes_and_scales_are_the_unfused_ones_bit_for_bit(model, dtype, tokens):
    (q, k, v), norm_rope = projection_and_norm_rope(model, tokens, dtype, "cuda")
    normed_q, normed_k = (norm_rope_kernel.apply(x, norm_rope) for x in (q, k))
    backend, sample = attention.dispatcher.backends["thyme-mma"], Sample.of(normed_k, v, normed_q)
    results = []
    for queries, keys, steps in ((q, k, norm_rope), (normed_q, normed_k, NO_NORM_ROPE)):
        kv = backend.allocate(sample, tokens, "fast")
        kv.fill(keys, v, 0, steps)
        quantized = norm_rope_kernel.quantize_queries(queries, steps, kv.blocks.statistics, 0.001)
        results.append([*kv.blocks[:2], kv.blocks.notes[..., :6], *quantized, kv.attend(queries, 0.1, steps)])
    assert all(torch.equal(fused, unfused) for fused, unfused in zip(*results, strict=True))


@pytest.mark.parametrize("tokens", [1, 261, 1797])
def test_whole_attention_with_one_table_for_a_batch_gives_the_unfused_bits(mode, tokens):
    """As H3's VAE calls it."""
    q, k, v = torch.stack(mode.qkv(tokens, dim=64, batch=3, dtype=torch.float16), 3).unbind(3)
    angles = torch.randn(1, tokens, 32, generator=torch.Generator().manual_seed(0)) * 3
    norm_rope = NormRope(q.new_ones(64), 1e-5, rope_table(angles).to(q))
    backend, precision = attention.dispatcher.backends[mode.options["backend"]], mode.options["precision"]
    unfused = backend.attend(*(backend.apply_norm_rope(x, norm_rope) for x in (q, k)), v, 0.125, precision)
    assert torch.equal(backend.attend_with_norm_rope(q, k, v, norm_rope, norm_rope, 0.125, precision), unfused)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "dim", "query_heads"), [(1, 64, 3), (77, 128, 0), (5000, 128, 6)])
def test_fused_statistics_match_pytorch(tokens, dim, query_heads):
    generator = torch.Generator("cuda").manual_seed(0)
    k, v, q = (torch.randn(2, tokens, heads, dim, generator=generator, device="cuda") for heads in (3, 3, query_heads))
    k[:, tokens // 2] *= 50
    v[..., ::2] += 4
    sample = Sample.of(k.half(), v.half(), q.half() if query_heads else None)
    torch.testing.assert_close(statistics.measure_fused(sample), statistics.measure(sample), rtol=1e-4, atol=1e-5)
