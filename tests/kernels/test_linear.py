import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels import int8_linear, linear, notices, quantize_weight
from comfy_thyme.kernels.linear.operands import Band, DenseWeight, Int8Weight, Residual, Rows
from harness.compare import relative_error

DTYPES = [torch.bfloat16, torch.float16]
OURS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("thyme", "thyme-mma", "thyme-mma-small")]
BACKENDS = ["reference", *OURS]
ERROR = 0.016


def gaussian(backend, *shape, dtype=torch.bfloat16, seed=0):
    device = "cpu" if backend == "reference" else "cuda"
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=dtype)


def layer(backend, inputs, outputs, dtype=torch.bfloat16):
    weight = gaussian(backend, outputs, inputs, dtype=dtype, seed=1) * inputs**-0.5
    return weight, gaussian(backend, outputs, dtype=dtype, seed=2)


def error(backend, x, weight, bias, activation=None):
    result = int8_linear(x, *quantize_weight(weight), bias, activation=activation, backend=backend)
    dense = Rows(x.float().reshape(-1, x.shape[-1]), activation).dense()
    return relative_error(result.reshape(dense.shape[0], -1), F.linear(dense, weight.float(), bias.float()))


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    rows=st.integers(1, 600),
    inputs=st.sampled_from([256, 300, 768, 1280]),
    outputs=st.sampled_from([64, 100, 264, 520]),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from([None, "gelu_tanh", "swiglu"]),
)
def test_any_shape_is_close_to_float32(backend, rows, inputs, outputs, dtype, activation):
    x = gaussian(backend, rows, inputs * (2 if activation == "swiglu" else 1), dtype=dtype)
    assert error(backend, x, *layer(backend, inputs, outputs, dtype), activation) < ERROR


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("loudness", [1, 1000])
def test_the_error_that_the_guard_sees_is_the_true_one(backend, dtype, activation, loudness):
    x, dense = gaussian(backend, 17, 768 * (1 + (activation == "swiglu")), dtype=dtype), layer(backend, 768, 64)[0]
    x[:, 5] *= loudness
    dense[:, 5] = 0
    weight, rows = Int8Weight(*quantize_weight(dense)), Rows(x, activation)
    error, product = linear.dispatcher.backends[backend].error_and_product(rows, weight)
    expected = F.linear(Rows(x.float(), activation).dense(), linear.dequantize_weight(weight.codes, weight.scales))
    found = linear.apply(rows, weight, backend=backend)
    assert torch.equal(found, linear.apply(Rows(x, activation), weight, backend=backend))
    assert (error.float().norm() / product.float().norm()).item() == pytest.approx(
        relative_error(found, expected), rel=0.15
    )


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", [0, 8, 130])
@pytest.mark.parametrize("gate_rows", [0, 1, 3])
def test_the_epilogue_matches_the_reference_in_place(backend, dtype, rank, gate_rows):
    rows, inputs, outputs = 1333, 1280, 4360
    x = gaussian(backend, rows, inputs, dtype=dtype)
    dense, bias = layer(backend, inputs, outputs, dtype)
    down, up = layer(backend, inputs, rank, dtype)[0], gaussian(backend, outputs, rank, dtype=dtype, seed=3) * 0.2
    weight = Int8Weight(*quantize_weight(dense), bias, linear.low_rank(down, up) if rank else None)
    gate = gaussian(backend, gate_rows, 2, outputs, dtype=dtype, seed=4)[:, 1] if gate_rows else None
    index = (torch.arange(rows, device="cuda") % 3).int() if gate_rows > 1 else None
    around = gaussian(backend, rows + 1, outputs + 16, dtype=dtype, seed=5)
    expected, stream = around.clone(), around[:rows, 8:-8]
    residual = Residual(stream, gate, index)
    expected[:rows, 8:-8] = linear.apply(Rows(x), weight, residual=residual, backend="reference")
    linear.apply(Rows(x), weight, residual=residual, out=stream, backend=backend)
    assert relative_error(around, expected) < 0.001
    assert torch.equal(around[rows:], expected[rows:])
    assert torch.equal(around[:, -8:], expected[:, -8:])


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("inputs", [256, 1024, 1280, 5120])
def test_a_tile_is_stored_whole_however_short_the_next_product_is(backend, inputs):
    rows, outputs = 5001, 3080  # several tiles for each multiprocessor
    x, stream = gaussian(backend, rows, inputs), gaussian(backend, rows, outputs, seed=3)
    dense, bias = layer(backend, inputs, outputs)
    weight = Int8Weight(*quantize_weight(dense), bias)
    expected = linear.apply(Rows(x), weight, residual=Residual(stream), backend="reference")
    linear.apply(Rows(x), weight, residual=Residual(stream), out=stream, backend=backend)
    assert (stream.float() - expected.float()).abs().max() < 0.13  # two steps of BF16, at the largest values


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    rows=st.integers(1, 600),
    inputs=st.sampled_from([256, 1280]),
    outputs=st.sampled_from([8, 40, 128, 264, 520]),
    dtype=st.sampled_from(DTYPES),
    biased=st.booleans(),
)
def test_swiglu_and_a_16_bit_layers_residual_are_close_to_float32(backend, rows, inputs, outputs, dtype, biased):
    x, (weight, bias) = gaussian(backend, rows, inputs, dtype=dtype), layer(backend, inputs, 2 * outputs, dtype)
    chosen, dense = linear.dispatcher.backends[backend], DenseWeight(weight, bias if biased else None)
    y, rounding = F.linear(x.float(), weight.float(), biased * bias.float()), 2 * torch.finfo(dtype).eps
    int8, widened = Int8Weight(*quantize_weight(weight), dense.bias), Rows(y, "swiglu").dense()
    assert relative_error(chosen.swiglu(Rows(x), dense).dense(), widened) < rounding
    assert relative_error(chosen.swiglu(Rows(x), int8).dense(), widened) < 3 * ERROR
    stream, gate = (gaussian(backend, count, 2 * outputs, dtype=dtype, seed=count + 3) for count in (rows, 1))
    expected = stream + gate * y
    chosen.add_dense(Rows(x), dense, Residual(stream, gate))
    assert relative_error(stream, expected) < rounding


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("inputs", [256, 2048])
def test_swiglu_is_stored_whole_for_several_tiles_on_each_multiprocessor(backend, inputs):
    x, (weight, bias) = gaussian(backend, 5001, inputs), layer(backend, inputs, 2 * 3080)
    for each in (Int8Weight(*quantize_weight(weight), bias), DenseWeight(weight, bias)):
        expected = Rows(linear.apply(Rows(x), each, backend=backend).float(), "swiglu").dense()
        found = linear.dispatcher.backends[backend].swiglu(Rows(x), each).dense()
        torch.testing.assert_close(found.float(), expected, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_low_rank_branch_far_below_one_int8_step_keeps_its_effect(backend):
    x, (dense, _) = gaussian(backend, 64, 512, dtype=torch.float16), layer(backend, 512, 256, torch.float16)
    down, up = layer(backend, 512, 4, torch.float16)[0], gaussian(backend, 256, 4, dtype=torch.float16, seed=3) * 0.002
    plain, branched = (
        linear.apply(Rows(x), Int8Weight(*quantize_weight(dense), None, branch), backend=backend).float()
        for branch in (None, linear.low_rank(down, up))
    )
    effect = x.float() @ down.float().T @ up.float().T
    assert float(((branched - plain) * effect).sum() / effect.square().sum()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    blocks=st.lists(
        st.tuples(st.sampled_from([256, 384, 520]), st.sampled_from([0, 8, 64, 130])), min_size=1, max_size=4
    ),
    shared=st.sampled_from([1, 32]),
    part=st.tuples(st.integers(0, 31), st.integers(1, 300)),
)
def test_any_outputs_of_joined_adapters_are_those_of_the_whole_product(backend, blocks, shared, part):
    ups = [gaussian(backend, *shape, seed=seed) for seed, shape in enumerate(blocks)]
    up = torch.cat([torch.block_diag(*ups), gaussian(backend, sum(map(len, ups)), shared)], 1) / 8
    x, down, (dense, bias) = (
        gaussian(backend, 9, 256),
        layer(backend, 256, up.shape[1])[0],
        layer(backend, 256, len(up)),
    )
    plain, span = Int8Weight(*quantize_weight(dense), bias), (8 * part[0], 8 * sum(part))
    whole, joined = (
        plain.beside((Band(0, len(up), linear.low_rank(down, up)),)),
        plain.beside(linear.side_branch(down, up)),
    )
    stream = gaussian(backend, 9, len(up), seed=7)
    residual = Residual(stream, gaussian(backend, 1, len(up), seed=8)).outputs(*span)
    expected = linear.apply(Rows(x), whole.outputs(*span), residual=residual, backend=backend)
    linear.apply(Rows(x), joined.outputs(*span), residual=residual, out=residual.stream, backend=backend)
    assert relative_error(residual.stream, expected) < 0.003


@pytest.mark.parametrize(("rank", "ranks"), [(128, [128] * 3), (16, [64])])
def test_a_side_branch_is_split_only_where_that_saves_work(rank, ranks):
    up = torch.block_diag(*gaussian("reference", 3, 512, rank))
    bands = linear.side_branch(gaussian("reference", 3 * rank, 256), up)
    assert [band.low_rank.up.shape[1] for band in bands] == ranks


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_zeros_gives_the_bias(backend, dtype):
    weight, bias = layer(backend, 256, 64, dtype)
    assert torch.equal(int8_linear(weight.new_zeros(256), *quantize_weight(weight), bias, backend=backend), bias)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_rows_and_a_view_that_starts_one_element_in(backend):
    weight, bias = layer(backend, 256, 64)
    assert int8_linear(weight.new_zeros(2, 0, 256), *quantize_weight(weight), backend=backend).shape == (2, 0, 64)
    assert error(backend, gaussian(backend, 1 + 33 * 256)[1:].view(33, 256), weight, bias) < ERROR


def test_an_odd_width_says_how_it_ran():
    assert error("reference", gaussian("reference", 9, 77), *layer("reference", 77, 64)) < ERROR
    assert any("width of 77 is padded" in message for message in notices.recorded())


@pytest.mark.parametrize("backend", OURS)
def test_the_last_rows_of_an_output_past_two_billion_elements(backend):
    x, (weight, bias) = gaussian(backend, 65600, 256), layer(backend, 256, 32768)
    result = int8_linear(x, *quantize_weight(weight), bias, backend=backend)
    assert relative_error(result[-200:], F.linear(x[-200:].float(), weight.float(), bias.float())) < ERROR


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"x": torch.zeros(4, 512)}, "codes must be int8"),
        ({"x": torch.zeros(4, 256, dtype=torch.int32)}, "x must be"),
        ({"codes": torch.zeros(8, 256)}, "codes must be int8"),
        ({"codes": torch.zeros(8, 256, dtype=torch.int8, device="meta")}, "codes is on meta"),
        ({"scales": torch.ones(3, 1)}, "scales must have"),
        ({"bias": torch.ones(3)}, "bias must have"),
        ({"activation": "relu"}, "activation must be"),
        ({"backend": "cutlass"}, "backend must be"),
    ],
)
def test_a_bad_argument_is_named(change, named):
    good = {"x": torch.zeros(4, 256), "codes": torch.zeros(8, 256, dtype=torch.int8), "scales": torch.ones(8, 1)}
    with pytest.raises((ValueError, TypeError), match=named):
        int8_linear(**good | change)
