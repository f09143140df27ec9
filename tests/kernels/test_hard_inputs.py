import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels import attend, attend_prepared, prepare_kv
from comfy_thyme.kernels.attention.hard_inputs import HARD_INPUTS, add_segments, add_sinks, add_unattended_values
from harness.compare import exact_attention, relative_error


def gaussian(mode, tokens, heads=2, dim=128):
    return mode.qkv(tokens, heads=heads, dim=dim, dtype=torch.float32)


def judged(q, k, v, rows, dtype=torch.bfloat16):
    q = q[:, rows]
    return [x.to(dtype) for x in (q[:, :: max(1, q.shape[1] // 200)], k, v)]


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_activations(mode, name):
    q, k, v = gaussian(mode, 8192)
    mode.check(*judged(q, k, v, HARD_INPUTS[name](q, k, v)), error=0.03 if "audio" in name else 0.05)


@given(
    tokens=st.integers(700, 3000),
    where=st.floats(0, 1),
    count=st.sampled_from([1, 2, 4, 8]),
    share=st.sampled_from([0.5, 0.9, 0.99]),
    mean=st.sampled_from([0, 0.5, 3]),
    dim=st.sampled_from([64, 128]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_sinks_anywhere_in_one_head(mode, tokens, where, count, share, mean, dim, dtype):
    q, k, v = gaussian(mode, tokens, dim=dim)
    start = round(where * (tokens - count))
    rows = add_sinks(q[:, :, 1:], k[:, :, 1:], v[:, :, 1:], share, slice(start, start + count), mean)
    q, k, v = judged(q, k, v, rows, dtype)
    result, expected = attend(q, k, v, **mode.options), exact_attention(q, k, v)
    assert all(relative_error(result[:, :, head], expected[:, :, head]) < 0.05 for head in range(2))


@pytest.mark.parametrize("shift", [0, 333, -514])
def test_quiet_audio_anywhere_in_the_sequence(mode, shift):
    q, k, v = gaussian(mode, 4000)
    rows = add_segments(q, k, v, 30)
    mode.check(*judged(q, k.roll(shift, 1), v.roll(shift, 1), rows), error=0.03)


def test_a_huge_value_that_is_attended_does_not_drown_the_weights_after_it(mode):
    q, k, v = mode.qkv(200, 1024, heads=8)
    v[:, 5] *= 1e5
    mode.check(q, k, v, error=0.05)


def test_an_outlier_key_in_an_uneven_block_brings_its_own_value(mode):
    q, k, v = mode.qkv(512, 2048, heads=4)
    k[:, 77] *= 100
    v += 2
    v[:, 77] *= 0.1
    v[:, 78] *= 0.001
    mode.check(q, k, v)


@given(cuts=st.lists(st.integers(600, 1199), min_size=1, max_size=6, unique=True))
def test_uneven_blocks_survive_being_written_in_parts(mode, cuts):
    q, k, v = gaussian(mode, 1200)
    add_unattended_values(q, k, v, slice(650, None, 200))
    q, k, v = judged(q, k, v + 1, slice(None))
    first, *rest = zip(*(x.tensor_split(sorted(cuts), 1) for x in (k, v)), strict=True)
    kv = prepare_kv(*first, **mode.options)
    for part in rest:
        kv.write(*part)
    assert relative_error(attend_prepared(q, kv), exact_attention(q, k, v)) < mode.error


def test_an_infinite_value_is_not_hidden(mode):
    q, k, v = mode.qkv(600)
    v[0, 300, 1, 5] = torch.inf
    assert not attend(q, k, v, **mode.options)[0, :, 1].isfinite().all()


def test_integer_kernels_do_the_references_arithmetic_in_uneven_blocks(integer_mode):
    q, k, v = gaussian(integer_mode, 1000)
    q, k, v = judged(q, k, v, add_sinks(q, k, v, 0.9, slice(500, 502), mean=0.5), torch.float16)
    expected = attend(q, k, v, precision="accurate", backend="reference")
    assert relative_error(attend(q, k, v, **integer_mode.options), expected) < 0.003
