import inspect
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfy_thyme.kernels import BackendUnavailableError, attend, attend_sparse, notices, sparse
from comfy_thyme.kernels.attention.backend import Sample
from comfy_thyme.kernels.attention.hard_inputs import add_sinks
from comfy_thyme.kernels.attention.trial_spec import among_nans
from comfy_thyme.kernels.cards import card_of
from comfy_thyme.kernels.sparse import launchers, reference
from comfy_thyme.kernels.sparse.backend import KEEP, Sparsity
from comfy_thyme.kernels.sparse.trial_spec import add_topics
from harness.compare import exact_attention, relative_error


@pytest.fixture(scope="session")
def way(mode, pytestconfig):
    if mode.options["backend"] == "thyme-mma-small":
        pytest.skip("has no sparse kernel")
    if mode.options == {"backend": "reference", "precision": "accurate"} and not pytestconfig.getoption("exhaustive"):
        pytest.skip("needs --exhaustive")
    return mode


def with_topics(way, tokens, topics=8, dtype=torch.bfloat16, **sizes):
    """Tokens of one topic lie far apart, so that only grouping can find them."""
    q, k, v = way.qkv(tokens, dtype=torch.float32, **sizes)
    add_topics(q, k, torch.arange(max(tokens, k.shape[1]), device=q.device) % topics)
    return [x.to(dtype) for x in (q, k, v)]


def shares(way, q, k, v, **sparsity):
    kept = torch.zeros(2, q.shape[2], device=q.device)
    backend = sparse.dispatcher.backends[way.options["backend"]]
    backend.attend(q, k, v, Sparsity(kept=kept, **sparsity), q.shape[3] ** -0.5, way.options["precision"])
    return (kept[0] / kept[1]).cpu()


def test_concentrated_attention_is_found_wherever_its_keys_lie(way):
    q, k, v = with_topics(way, 4096)
    assert relative_error(attend_sparse(q, k, v, keep=0.4, **way.options), exact_attention(q, k, v)) < 0.06


def test_attention_without_structure_really_is_approximated(way):
    q, k, v = way.qkv(2048)
    assert 0.3 < relative_error(attend_sparse(q, k, v, **way.options), exact_attention(q, k, v)) < 1


def test_keep_1_is_dense(way):
    q, k, v = way.qkv(700)
    assert torch.equal(attend_sparse(q, k, v, keep=1, **way.options), attend(q, k, v, **way.options))


@settings(max_examples=15)
@given(
    queries=st.integers(1, 1500),
    keys=st.integers(1, 1500),
    heads=st.sampled_from([(2, 2), (4, 2)]),
    dim=st.sampled_from([64, 128]),
    batch=st.integers(1, 2),
    dense=st.sampled_from([0, 1, 200]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_any_shape_that_keeps_all_but_a_hair_is_as_right_as_dense(way, queries, keys, heads, dim, batch, dense, dtype):
    tensors = way.qkv(queries, keys, *heads, dim, batch, dtype)
    inputs = list(map(among_nans, tensors))
    first, second = (attend_sparse(*inputs, keep=0.9999, dense=dense, **way.options) for _ in range(2))
    assert relative_error(first, exact_attention(*tensors)) < way.error * (1.1 if queries > 16 else 1.5)
    assert torch.equal(first, second)
    assert all(map(torch.equal, inputs, tensors))


@pytest.mark.parametrize("tokens", [129, 1001, 2500])
def test_where_a_summary_is_exact_so_is_the_result(way, tokens):
    """All queries are the mean query."""
    q, k, v = way.qkv(tokens, heads=4)
    q, v = q[:, :1].expand_as(q), v + 1
    assert relative_error(attend_sparse(q, k, v, keep=0.1, **way.options), exact_attention(q, k, v)) < 0.03


def test_dense_tokens_are_exact_as_queries_and_as_keys(way):
    q, k, v = way.qkv(2000, heads=4)
    assert (
        relative_error(attend_sparse(q, k, v, dense=300, **way.options)[:, :300], exact_attention(q[:, :300], k, v))
        < way.error
    )
    k[:, :300] *= 3  # which gives them nearly all the weight
    expected = exact_attention(q, k, v)
    with_dense, without = (attend_sparse(q, k, v, keep=0.01, dense=dense, **way.options) for dense in (300, 0))
    assert relative_error(with_dense, expected) < 0.07 < 0.2 < relative_error(without, expected)


def test_a_batch_is_its_items_in_any_layout(way):
    q, k, v = with_topics(way, 900, batch=2)
    both = attend_sparse(*(x.transpose(1, 2) for x in (q, k, v)), layout="HND", **way.options).transpose(1, 2)
    assert torch.equal(both[1:], attend_sparse(q[1:], k[1:], v[1:], **way.options))


def test_an_outlier_key_is_never_skipped(way):
    q, k, v = with_topics(way, 3000)
    k[:, 1777] *= 100
    assert relative_error(attend_sparse(q, k, v, keep=0.5, **way.options), exact_attention(q, k, v)) < 0.06


def test_a_sink_counts_even_in_a_skipped_block(way):
    q, k, v = way.qkv(3000, dtype=torch.float32)
    add_sinks(q, k, v, 0.9, slice(1500, 1501), mean=0.5)
    q, k, v = (x.bfloat16() for x in (q, k, v))
    assert relative_error(attend_sparse(q, k, v, keep=0.05, **way.options), exact_attention(q, k, v)) < 0.2


@pytest.mark.parametrize("zero", [(0,), (1,), (2,), (0, 1, 2)])
def test_zeros_are_right_and_keep_their_share(way, zero):
    q, k, v = (x * (at not in zero) for at, x in enumerate(way.qkv(2048, heads=4)))
    found, expected = attend_sparse(q, k, v, **way.options), exact_attention(q, k, v)
    assert (found - expected).norm() <= 0.05 * expected.norm()
    assert shares(way, q, k, v).mean() < 0.3


@pytest.mark.parametrize("size", [1e-4, 1e2, 1e4])
def test_extreme_sizes_stay_finite(way, size):
    assert attend_sparse(*(x * size for x in way.qkv(900, dtype=torch.float16)), **way.options).isfinite().all()


@pytest.mark.parametrize("culprit", range(3))
def test_a_nan_is_not_hidden(way, culprit):
    tensors = way.qkv(900)
    tensors[culprit][0, 300, 1, 5] = torch.nan
    assert attend_sparse(*tensors, **way.options)[0, 300, 1].isnan().any()


def test_keep_is_a_mean_that_goes_to_the_heads_that_need_it(way):
    q, k, v = way.qkv(4096, dtype=torch.float32)
    add_topics(q[:, :, :1], k[:, :, :1], torch.arange(4096, device=q.device) * 8 // 4096)
    found = shares(way, *(x.bfloat16() for x in (q, k, v)), keep=0.5)
    assert found.mean() == pytest.approx(0.5, abs=0.01)
    assert found[0] < 0.35 < 0.65 < found[1]


def test_a_head_gets_its_least_share_on_top(way):
    q, k, v = way.qkv(2048, heads=3)
    plain = shares(way, q, k, v)
    raised = shares(way, q, k, v, least=torch.tensor([0, 0.6, 1], device=q.device))
    assert raised.tolist() == pytest.approx([plain[0].item(), 0.6, 1], abs=0.02)


@given(queries=st.integers(1, 300_000), dense=st.integers(0, 5000))
def test_windows_cover_the_queries_once_and_hold_whole_tiles(queries, dense):
    windows = sparse.dispatcher.backends["reference"].windows(queries, dense)
    assert [each.start for each in windows] == [0, *(each.stop for each in windows[:-1])]
    assert windows[-1].stop == queries
    assert all(each.start % 192 == 0 and (each.start >= dense or each is windows[0]) for each in windows)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"keep": 0}, "keep"),
        ({"keep": 25}, "keep"),
        ({"keep": math.nan}, "keep"),
        ({"dense": -1}, "dense"),
        ({"dense": 0.5}, "dense"),
        ({"backend": "sage"}, "backend must be"),
        ({"layout": "x"}, "layout"),
    ],
)
def test_a_bad_argument_is_named(change, named):
    with pytest.raises(ValueError, match=named):
        attend_sparse(*torch.zeros(3, 1, 4, 2, 64), **change)


def test_without_a_sparse_kernel_it_is_dense_and_says_so(fresh_dispatch):
    q, k, v = torch.randn(3, 1, 300, 2, 64)
    assert torch.equal(attend_sparse(q, k, v), attend(q, k, v))
    assert any("sparse attention runs on dense" in message for message in notices.recorded())
    assert attend_sparse(q[:, :0], k, v).shape == (1, 0, 2, 64)
    assert inspect.signature(attend_sparse).parameters["keep"].default == KEEP
    with pytest.raises(BackendUnavailableError):
        attend_sparse(q, k, v, backend="thyme")


@pytest.mark.parametrize("precision", ["fast", "accurate"])
def test_the_trials_checks_are_within_the_methods_reach(precision):
    spec = sparse.SparseTrialSpec.of(sparse.attention.call_of(torch.device("cpu"), torch.bfloat16, 128, precision))
    for check in spec.checks():
        assert relative_error(check.run(sparse.dispatcher.backends["reference"]), check.expected) < 0.75 * check.bound


@pytest.mark.gpu
@given(tokens=st.integers(1, 50_000), first=st.sampled_from([0, 256]), unit=st.sampled_from([128, 192]))
def test_the_kernel_groups_as_tightly_as_the_reference(tokens, first, unit):
    generator = torch.Generator("cuda").manual_seed(tokens)
    x = (torch.randn(3, tokens, 32, device="cuda", generator=generator) * 0.7 ** torch.arange(32, device="cuda")).half()
    order, places = launchers.group(x, first, unit, 128), torch.arange(tokens, device="cuda").expand(3, -1)
    assert torch.equal(order.sort().values.long(), places)
    assert torch.equal(order[:, :first].long(), places[:, :first])
    if (whole := (tokens - first) // unit * unit) > 0:
        ours, theirs = (
            reference.in_order(x, each)[:, first : first + whole].float().unflatten(1, (-1, unit)).var(2).sum()
            for each in (order, reference.group(x, first, unit))
        )
        assert ours < 1.05 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("backend", ["thyme", "thyme-mma"])
def test_given_one_order_the_kernels_do_the_references_arithmetic(monkeypatch, backend, dim):
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        torch.randn(1, *size, dim, device="cuda", generator=generator).half()
        for size in ((900, 4), (17001, 2), (17001, 2))
    )
    sample, ours = Sample.of(k, v, q), sparse.dispatcher.backends[backend]
    monkeypatch.setattr(reference, "group", lambda x, first, unit: launchers.group(x, first, unit, dim).long())
    found = launchers.directions(sample, 0.1)
    assert all(relative_error(*pair) < 0.01 for pair in zip(found, reference.directions(sample, 0.1), strict=True))
    monkeypatch.setattr(reference, "directions", launchers.directions)
    kv = ours.prepare([k, v], sample, Sparsity(), 0.1, "accurate")
    twin = reference.ReferenceSparseKV([k, v], sample, Sparsity(), 0.1, "accurate", ours.query_tile)
    assert relative_error(kv.terms[..., :3], twin.terms) < 0.001
    ranks = []
    for each in (kv, twin):
        monkeypatch.setattr(each, "thresholds", lambda found, run=each.thresholds: run(ranks.append(found) or ranks[0]))
    found = kv.attend(q, 0)
    monkeypatch.setattr(reference, "rank", lambda *args, run=reference.rank: ranks.append(run(*args)) or ranks[0])
    assert relative_error(found, twin.attend(q, 0)) < 0.01
    assert relative_error(ranks[0], ranks[1]) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["thyme", "thyme-mma"])
def test_200_000_tokens_past_32_bit_offsets_with_no_wait_for_the_card(backend):
    q, k, v = torch.empty(1, 200_064, 3, 56, 128, dtype=torch.bfloat16, device="cuda")[:, :, :, -2:].normal_().unbind(2)
    add_topics(q, k, torch.arange(200_064, device="cuda") % 16)
    attend_sparse(q[:, :999], k[:, :999], v[:, :999], backend=backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = attend_sparse(q, k, v, dense=500, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for rows in (slice(256), slice(-256, None)):
        assert relative_error(result[:, rows], exact_attention(q[:, rows], k, v)) < 0.1


@pytest.mark.gpu
def test_kitchens_sparse_attention_is_a_backend_that_auto_passes_over():
    q, k, v = torch.randn(3, 1, 20_000, 2, 128, device="cuda")
    if cause := sparse.dispatcher.backends["kitchen"].unavailable(card_of(q.device)):
        pytest.skip(cause)
    add_topics(q, k, torch.arange(20_000, device="cuda") // 2000)
    q, k, v = (x.bfloat16() for x in (q, k, v))
    assert relative_error(attend_sparse(q, k, v, dense=100, backend="kitchen"), exact_attention(q, k, v)) < 0.1
    assert sparse.dispatcher.choose("auto", sparse.call_of(q, 4096, 4096, 2, 2, 128, KEEP, "fast")).name != "kitchen"
