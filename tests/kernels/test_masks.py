"""Masks that stay in 8 bits: padding, a bias for each key, and one for ranges of queries and keys."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels import attend, attention, notices
from comfy_thyme.kernels.attention.backend import KEY_BIAS
from comfy_thyme.kernels.attention.exact_rows import exact_rows
from comfy_thyme.kernels.attention.masks import bias_of_queries, key_biases
from harness.compare import exact_attention, relative_error

ACCURATE = 0.022


def masks(queries, keys, device):
    index, generator = torch.arange(keys), torch.Generator().manual_seed(0)
    padding = torch.stack([index < keys // 2, index >= keys - 40])[:, None, None]
    guides = torch.zeros(queries, keys)
    guides[:100, 200:] = guides[100:, :200] = torch.tensor(0.3).log()
    found = {
        "padding": padding,
        "additive padding": (~padding) * torch.finfo(torch.bfloat16).min,
        "expanded": padding.to(device).expand(2, 2, queries, keys),  # moving it would make a copy for each head
        "each key": torch.randn(1, keys, generator=generator),
        "far from zero": torch.randn(1, keys, generator=generator) - 5000,
        "ranges": guides,
    }
    return {name: mask.to(device) for name, mask in found.items()}


@pytest.mark.parametrize("kind", list(masks(1, 1, "cpu")))
@pytest.mark.usefixtures("fresh_dispatch")
def test_a_mask_stays_in_8_bits_without_a_notice(mode, kind):
    q, k, v = mode.qkv(150, 301, batch=2)
    mask = masks(150, 301, mode.device)[kind]
    found = attend(q, k, v, mask=mask, **mode.options)
    assert 0.005 < relative_error(found, exact_attention(q, k, v, mask=mask)) < ACCURATE
    assert notices.recorded() == []


def test_what_padding_holds_does_not_matter(mode):
    q, k, v = mode.qkv(70, 300, heads=4, key_heads=2, dim=64)
    mask = torch.arange(300, device=q.device) % 7 < 4
    clean = attend(q, k, v, mask=mask, **mode.options)
    k[:, ~mask], v[:, ~mask] = 1e4, torch.nan
    assert torch.equal(attend(q, k, v, mask=mask, **mode.options), clean)


def test_queries_that_see_no_key_give_zeros(mode):
    q, k, v = mode.qkv(70)
    mask = (torch.arange(70, device=q.device) < 50)[:, None].expand(70, 70)
    found = attend(q, k, v, mask=mask, **mode.options)
    assert not found[:, 50:].any()
    assert relative_error(found[:, :50], exact_attention(q[:, :50], k, v)) < ACCURATE


def test_the_trial_passes_right_kernels_and_no_check_passes_one_that_drops_the_mask(mode):
    call = attention.call_of(torch.device(mode.device), torch.bfloat16, 128, "fast", (KEY_BIAS,))
    backend = attention.dispatcher.backends[mode.options["backend"]]
    for check in attention.dispatcher.spec_for(call).checks():
        assert relative_error(check.run(backend).cpu(), check.expected) < check.bound, check.name
        idle = backend.attend(*check.inputs, 128**-0.5, "accurate") if check.inputs[1:] else check.inputs[0]
        assert relative_error(idle.cpu(), check.expected) > 2 * check.bound, check.name


@given(st.lists(st.integers(1, 5), min_size=1, max_size=12), st.integers(1, 9))
def test_ranges_give_back_the_mask_unless_there_are_too_many(lengths, keys):
    rows = torch.randn(len(lengths), keys, generator=torch.Generator().manual_seed(keys))
    mask = rows.repeat_interleave(torch.tensor(lengths), 0)
    ranges = key_biases(mask, *mask.shape)
    assert (ranges is None) == (len(lengths) > 8)
    if ranges:
        found = bias_of_queries([each[:2] for each in ranges], range(len(mask)))
        assert torch.allclose(found, mask, atol=0.005)


def test_a_mask_for_each_head_is_of_another_kind():
    assert key_biases(torch.randn(1, 2, 1, 9), 5, 9) is None


def test_the_guards_exact_rows_take_a_bias():
    q, k, v = torch.randn(1, 5, 4, 64), *torch.randn(2, 1, 1100, 2, 64)
    bias = torch.randn(5, 1100)
    assert relative_error(exact_rows(q[0], k[0], v[0], 0.125, bias), exact_attention(q, k, v, mask=bias)[0]) < 1e-5
