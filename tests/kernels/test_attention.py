import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels import attend, attend_prepared, notices, prepare_kv
from comfy_thyme.kernels.attention import cudnn
from comfy_thyme.kernels.attention.trial_spec import among_nans
from harness.compare import exact_attention, relative_error

DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    "lengths", [*((n, n) for n in (1, 9, 31, 32, 33, 63, 65, 127, 128, 129, 257)), (1001, 503)], ids=str
)
def test_odd_lengths_among_nans(mode, lengths):
    q, k, v = map(among_nans, mode.qkv(*lengths, heads=8))
    freed = [q.new_full((1 << size,), torch.nan) for size in range(8, 21) for _ in range(4)]
    del freed
    mode.check(q, k, v)


@given(
    queries=st.integers(64, 500),
    keys=st.integers(1, 2600),
    heads=st.sampled_from([(4, 4), (6, 2), (28, 4)]),
    dim=st.sampled_from([64, 128]),
    batch=st.integers(1, 2),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(["NHD", "HND"]),
)
def test_any_shape_is_close_repeatable_and_leaves_its_inputs(mode, queries, keys, heads, dim, batch, dtype, layout):
    keys = keys if mode.device == "cuda" else keys // 8 + 1
    tensors = mode.qkv(queries, keys, *heads, dim, batch, dtype)
    arrange = (lambda x: x) if layout == "NHD" else (lambda x: x.transpose(1, 2))
    inputs = [arrange(x).clone(memory_format=torch.contiguous_format) for x in tensors]
    first, second = (attend(*inputs, layout=layout, **mode.options) for _ in range(2))
    assert relative_error(arrange(first), exact_attention(*tensors)) < mode.error
    assert torch.equal(first, second)
    assert all(torch.equal(arrange(used), fresh) for used, fresh in zip(inputs, tensors, strict=True))


@pytest.mark.parametrize("dim", [64, 128])
def test_integer_kernels_do_the_references_arithmetic(integer_mode, dim):
    q, k, v = integer_mode.qkv(300, 1000, dim=dim, dtype=torch.float16)
    expected = attend(q, k, v, precision="accurate", backend="reference")
    assert relative_error(attend(q, k, v, **integer_mode.options), expected) < 0.003


def test_a_querys_result_does_not_depend_on_its_neighbours(mode):
    q, k, v = mode.qkv(500, 3000 if mode.device == "cuda" else 300)
    kv = prepare_kv(k * 4, v, **mode.options)
    parts = torch.cat([attend_prepared(part, kv) for part in q.split(101, 1)], 1)
    tolerance = 0 if mode.device == "cuda" else 1e-3  # the CPU's float32 products vary with their shape
    assert relative_error(parts, attend_prepared(q, kv)) <= tolerance


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 1000), (torch.float16, 65504), (torch.bfloat16, 1e5)])
def test_a_constant_v_comes_out_unchanged(mode, dtype, value):
    q, k, v = mode.qkv(64, 4096, dtype=dtype)
    assert torch.equal(attend(q * 0, k, v.fill_(value), **mode.options), v[:, :64])


@pytest.mark.parametrize("dtype", DTYPES)
def test_all_zeros(mode, dtype):
    q, k, v = mode.qkv(130, 257, heads=8, dtype=dtype)
    mode.check(q * 0, k, v)
    mode.check(q, k * 0, v)
    mode.check(q * 0, k * 0, v)
    assert not attend(q, k, v * 0, **mode.options).any()


@pytest.mark.parametrize("case", ["k channel", "q channel", "v channel", "four k channels", "k offset", "v offset"])
def test_loud_channels_and_offsets(mode, case):
    # A head with one outlier channel in V is a single draw of its rounding, so that takes many heads.
    q, k, v = mode.qkv(*((64, 1024, 64) if case == "v channel" else (512, 4096, 4)), dtype=torch.float16)
    if case == "four k channels":
        k[..., [19, 34, 67, 82]] *= 20
        q *= 0.6
    elif case.endswith("channel"):
        {"q": q, "k": k, "v": v}[case[0]][..., 7] *= 100
    else:
        {"k": k, "v": v}[case[0]].add_(50)
    mode.check(q, k, v)


@pytest.mark.parametrize("position", [8, 77])  # one that the statistics sample, and one that they miss
def test_one_key_a_hundred_times_the_rest(mode, position):
    q, k, v = mode.qkv(1024, 4096, heads=4)
    k[:, position] *= 100
    mode.check(q, k, v)
    few = slice(position - 2, position + 2)
    mode.check(q, k[:, few], v[:, few])


@given(
    keys=st.integers(200, 1500),
    loud=st.dictionaries(st.integers(0, 7), st.sampled_from([10, 30, 100, 1000]), min_size=1, max_size=3),
    dim=st.sampled_from([64, 128]),
    dtype=st.sampled_from(DTYPES),
    cut=st.floats(0.5, 1),
)
def test_outlier_keys_survive_later_writes_and_go_when_overwritten(mode, keys, loud, dim, dtype, cut):
    q, k, v = mode.qkv(256, keys, heads=4, key_heads=2, dim=dim, batch=2, dtype=dtype)
    quiet, cut = k.clone(), int(cut * keys)
    for group, loudness in loud.items():
        k[1, group // 4 * 128 + group % 4 * 4 + 17, 1] *= loudness
    kv = prepare_kv(k[:, :cut], v[:, :cut], **mode.options)
    kv.write(k[:, cut:], v[:, cut:])
    assert relative_error(attend_prepared(q, kv)[1, :, 2:], exact_attention(q, k, v)[1, :, 2:]) < mode.error * 1.1
    kv = prepare_kv(quiet, v, **mode.options)
    for keys_now in (k, quiet):
        kv.write(keys_now[:, 1:], v[:, 1:], 1)
    assert relative_error(attend_prepared(q, kv), exact_attention(q, quiet, v)) < mode.error * 1.1


@pytest.mark.parametrize("size", [1e-4, 1e2, 1e4])
def test_extreme_sizes_stay_among_the_values(mode, size):
    q, k, v = mode.qkv(130, 700, dtype=torch.float16)
    result = attend(q * size, k * size, v * size, **mode.options).float()
    expected = exact_attention(q * size, k * size, v * size)
    # Where softmax picks one key, rounding may pick the runner-up for a few queries.
    row_errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert result.isfinite().all()
    assert row_errors.median() < mode.error


@pytest.mark.parametrize("culprit", range(3))
def test_a_nan_is_not_hidden(mode, culprit):
    tensors = mode.qkv(600)
    tensors[culprit][0, 300, 1, 5] = torch.nan
    assert attend(*tensors, **mode.options)[0, 300, 1].isnan().any()


def test_no_tokens(mode):
    assert attend(*mode.qkv(0, 5), **mode.options).shape == (1, 0, 2, 128)
    assert attend(*mode.qkv(0, 0), **mode.options).shape == (1, 0, 2, 128)
    assert not attend(*mode.qkv(5, 0), **mode.options).any()


def test_views_that_start_one_element_in(mode):
    mode.check(*(x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x) for x in mode.qkv(200, heads=4)))


@pytest.mark.parametrize("tokens", [100_000, 200_064])
def test_the_last_rows_of_a_fused_buffer_past_32_bit_offsets(gpu_mode, tokens):
    fused = torch.empty(1, tokens, 3, 56, 128, dtype=torch.bfloat16, device="cuda")[:, :, :, -4:].normal_()
    q, k, v = fused.unbind(2)
    v[:, -64:] *= 30  # so that the last keys matter
    result = attend(q, k, v, **gpu_mode.options)
    assert relative_error(result[:, -256:], exact_attention(q[:, -256:], k, v)) < gpu_mode.error


@pytest.mark.parametrize("dim", [40, 160, 256])
def test_other_head_sizes_are_right_with_one_notice(mode, dim):
    mode.check(*mode.qkv(70, dim=dim))
    before = notices.recorded()
    mode.check(*mode.qkv(90, dim=dim))
    assert any(f"width of {dim}" in message for message in before)
    assert notices.recorded() == before


def test_masks_causality_and_scales_are_honoured(mode):
    q, k, v = mode.qkv(150, heads=8)
    additive = mode.qkv(150, heads=1, dim=150)[0][0, :, 0]
    for options in ({"mask": additive > -1}, {"mask": additive}, {"causal": True}, {"scale": 0.03}, {"scale": -0.05}):
        mode.check(q, k, v, **options)
    both = attend(q, k, v, mask=additive, causal=True, **mode.options)
    later = torch.full_like(additive, -torch.inf).triu(1)
    assert relative_error(both, exact_attention(q, k, v, mask=additive + later)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [-0.05, 0])
def test_pytorchs_own_kernels_get_no_scale_that_breaks_them(scale):
    q, k, v = (torch.randn(1, tokens, 2, 128, dtype=torch.bfloat16, device="cuda") for tokens in (150, 333, 333))
    result = attend(q, k, v, scale=scale, backend="exact")
    assert relative_error(result.cpu(), exact_attention(q.cpu(), k.cpu(), v.cpu(), scale)) < 0.005


@pytest.mark.gpu
def test_cudnn_takes_long_strided_sequences_on_hopper_unless_pytorchs_attention_is_patched(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    q, k, v = torch.randn(2, 1797, 4, 3, 64, dtype=torch.float16, device="cuda").unbind(3)
    assert relative_error(cudnn.attend_if_faster(q, k, v), exact_attention(q, k, v)) < 0.001
    assert cudnn.attend_if_faster(q, k[:, :512], v[:, :512]) is None
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q)
    assert cudnn.attend_if_faster(q, k, v) is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float32_runs_exactly(device):
    q, k, v = torch.randn(3, 1, 50, 2, 64, device=device)
    assert relative_error(attend(q, k, v), exact_attention(q, k, v)) < 1e-5


@given(writes=st.lists(st.tuples(st.floats(0, 1), st.integers(1, 300), st.booleans()), min_size=1, max_size=5))
def test_prepared_keys_are_extended_overwritten_and_rewound_anywhere(mode, writes):
    q, k, v = mode.qkv(128, 100, heads=4, batch=2)
    kv = prepare_kv(k, v, **mode.options)
    for number, (where, count, rewind) in enumerate(writes):
        start, (_, new_k, new_v) = round(where * kv.length), mode.qkv(number + 1, count, heads=4, batch=2)
        if rewind:
            kv.truncate(start)
            k, v = k[:, :start], v[:, :start]
        kv.write(new_k, new_v, start)
        k, v = (torch.cat([old[:, :start], new, old[:, start + count :]], 1) for old, new in ((k, new_k), (v, new_v)))
    assert kv.length == k.shape[1]
    assert relative_error(attend_prepared(q, kv), exact_attention(q, k, v)) < mode.error * 1.1


def test_later_values_far_above_the_first_are_not_clipped(mode):
    q, k, v = mode.qkv(128, 600, heads=8)
    v[:, 300:] *= 1000
    kv = prepare_kv(k[:, :0], v[:, :0], **mode.options)
    for part in (slice(0, 300), slice(300, 600)):
        kv.write(k[:, part], v[:, part])
    assert relative_error(attend_prepared(q, kv), exact_attention(q, k, v)) < mode.error


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"q": torch.zeros(4, 2, 64)}, "q must have 4 dimensions"),
        ({"q": torch.zeros(1, 4, 3, 64)}, "q has 3 heads"),
        ({"q": torch.zeros(1, 4, 2, 32)}, "q's head size"),
        ({"q": torch.zeros(1, 4, 2, 64).half()}, "q's dtype"),
        ({"v": torch.zeros(1, 5, 2, 64)}, "v has 5 tokens"),
        ({"v": torch.zeros(1, 4, 2, 64, device="meta")}, "v is on meta"),
        ({"k": torch.zeros(1, 4, 2, 64).int()}, "k must be"),
        ({"mask": torch.zeros(3, 4)}, "mask"),
        ({"scale": torch.nan}, "scale must be"),
        ({"layout": "BHSD"}, "layout must be"),
        ({"precision": "best"}, "precision must be"),
        ({"backend": "flash"}, "backend must be"),
    ],
)
def test_a_bad_argument_is_named(change, named):
    with pytest.raises((ValueError, TypeError), match=named):
        attend(**dict.fromkeys("qkv", torch.zeros(1, 4, 2, 64)) | change)
