"""The tests that take `sage` run on stand-ins, and on a GPU on whichever SageAttention is importable."""

import contextlib
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from comfy_thyme.kernels import BackendUnavailableError, attend, attend_prepared, attention, notices, prepare_kv
from comfy_thyme.kernels import dispatch as dispatching
from comfy_thyme.kernels.attention.norm_rope import NormRope, rope_table
from comfy_thyme.kernels.attention.sage import archs, compiled, installed, launching
from comfy_thyme.kernels.backend import HALF_DTYPES
from comfy_thyme.kernels.cards import Card, card_of

stand_in = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("sage_stand_in.py"))))
RADEON = Card("hip", "Radeon RX 7900")
KINDS = (*archs.LOOPS, "public")
TOLERANCES = {"fp16": 0.025, "public": 0.025}  # FP8's is 0.05
dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES)


def nvidia(arch):
    return Card("cuda", f"an sm{arch} card", arch)


class Stream:
    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def wait_stream(self, other):
        self.calls.append(f"{self.name} waits for {other.name}")


@pytest.fixture(autouse=True)
def seeded(fresh_dispatch):
    torch.manual_seed(0)


@pytest.fixture
def pretend(monkeypatch, waive_trials):
    """Replaces the card, and any real SageAttention. Gives the list of calls that reach the stand-in."""

    def install(flavour, card, cuda="13.0"):
        waive_trials()
        calls = []
        modules, namespaces = stand_in.build(flavour, calls) if flavour else ({}, {})
        for name in [name for name in sys.modules if name.split(".")[0] == "sageattention"]:
            monkeypatch.delitem(sys.modules, name)
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        for name, namespace in namespaces.items():
            monkeypatch.setattr(torch.ops, name, namespace)
        for module in (dispatching, compiled):
            monkeypatch.setattr(module, "card_of", lambda _: card)
        default = Stream("default", calls)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: default)
        monkeypatch.setattr(torch.cuda, "default_stream", lambda: default)
        installed._imported.cache_clear()
        return calls

    yield install
    installed._imported.cache_clear()


@pytest.fixture(
    params=[
        *(("cpu", kind) for kind in KINDS),
        *(pytest.param(("cuda", kind), marks=pytest.mark.gpu) for kind in KINDS),
    ],
    ids="-".join,
)
def sage(request, monkeypatch):
    """Forces one main loop, or the public call. Nothing may fall back unless the test takes the notice away."""
    device, kind = request.param
    arch, calls = 90, None
    if device == "cpu":
        calls = request.getfixturevalue("pretend")("triton" if kind == "public" else "source", nvidia(arch))
    else:
        pytest.importorskip("sageattention")
        arch = card_of(torch.device("cuda", 0)).arch
        if installed.has_compiled_kernels() == (kind == "public"):
            pytest.skip("for another flavour")
        if arch != 90 and kind not in ("public", *archs.LOOPS_BY_ARCH[arch]):
            pytest.skip("for another arch")
    if kind != "public":
        monkeypatch.setitem(archs.LOOPS_BY_ARCH, arch, (kind,))
    backend = "sage-triton" if kind == "public" else "sage"
    yield SimpleNamespace(device=device, kind=kind, backend=backend, tolerance=TOLERANCES.get(kind, 0.05), calls=calls)
    assert notices.recorded() == []


def inputs(device="cpu", queries=67, keys=257, dtype=torch.bfloat16, heads=2, key_heads=2, dim=128, batch=2):
    """Views that start one element into buffers of NaN, with freed memory full of NaN too."""
    tensors = []
    for tokens, count in ((queries, heads), (keys, key_heads), (keys, key_heads)):
        buffer = torch.full((batch, tokens + 128, count, dim + 8), torch.nan, dtype=dtype, device=device)
        tensors.append(buffer[:, :tokens, :, 1 : dim + 1].normal_())
    for size in (1 << 14, 1 << 18, 1 << 21):
        torch.full((size,), -1, dtype=torch.int8, device=device)
    return tensors


def exact(q, k, v, scale=None):
    return stand_in.weighted_values(q.float() * (q.shape[3] ** -0.5 if scale is None else scale), k.float(), v.float())


def error(found, expected):
    return ((found.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("flavour", ["source", "stable-abi"])
@pytest.mark.parametrize(
    ("arch", "cuda", "kernel"),
    [
        (80, "13.0", f"_qattn_sm80.{stand_in.FP16}"),
        (86, "13.0", f"_qattn_sm80.{stand_in.FP16}"),
        (89, "13.0", f"_qattn_sm89.{stand_in.SHORT_SUM}"),
        (89, "12.6", f"_qattn_sm89.{stand_in.LONG_SUM}"),
        (90, "13.0", f"_qattn_sm90.{stand_in.LONG_SUM}"),
        (120, "12.8", f"_qattn_sm89.{stand_in.SHORT_SUM}"),
    ],
)
def test_each_arch_gets_its_kernel(pretend, flavour, arch, cuda, kernel):
    calls, (q, k, v) = pretend(flavour, nvidia(arch), cuda), inputs()
    assert error(attend(q, k, v, backend="sage"), exact(q, k, v)) < 0.05
    assert {call for call in calls if not call.startswith("_fused")} == {kernel}
    assert notices.recorded() == []


def test_a_build_without_the_fastest_kernel_uses_the_next(pretend):
    calls = pretend("source", nvidia(89))
    delattr(sys.modules["sageattention._qattn_sm89"], stand_in.SHORT_SUM)
    attend(*inputs(), backend="sage")
    assert calls[-1] == f"_qattn_sm89.{stand_in.LONG_SUM}"


@pytest.mark.parametrize(
    ("flavour", "card", "name"),
    [
        *(("triton", nvidia(arch), "sage-triton") for arch in (80, 86, 89, 90)),
        *((flavour, RADEON, "sage-hip") for flavour in ("triton", "source")),
    ],
)
def test_version_1_and_hip_get_the_public_call(pretend, flavour, card, name):
    calls, (q, k, v) = pretend(flavour, card), inputs()
    assert attention.choose_for(q, k, "sage", "fast").name == name
    assert error(attend(q, k, v, backend="sage"), exact(q, k, v)) < 0.01
    assert set(calls) == {"sageattn"}


@pytest.mark.parametrize(("keys", "count"), [(256, 1), (257, 2), (16383, 1)])
def test_the_public_call_is_repeated_only_where_padding_matters(pretend, keys, count):
    calls, (q, k, v) = pretend("triton", nvidia(86)), inputs(queries=9, keys=keys, batch=1)
    assert error(attend(q / 8, k, v + 3, backend="sage"), exact(q / 8, k, v + 3)) < 0.004
    calls.clear()
    attend(q, k, v, backend="sage")
    assert len(calls) == count


def test_version_1_is_never_launched_on_sm120(pretend):
    calls = pretend("triton", nvidia(120))
    with pytest.raises(BackendUnavailableError, match=r"version 1.*runs on more cards"):
        attend(*inputs(), backend="sage")
    assert calls == []


@pytest.mark.parametrize(
    ("source", "cure"),
    [
        ("raise ModuleNotFoundError(name='sageattention')", "not installed"),
        ("raise ModuleNotFoundError(\"No module named 'triton'\", name='triton')", "triton-windows"),
        ("raise ImportError('DLL load failed while importing _fused')", "DLL load failed.*Visual C"),
        ("raise ImportError('DLL load failed: The specified procedure could not be found.')", "another PyTorch"),
        ("raise ImportError('libstdc++.so.6: version GLIBCXX_3.4.32 not found')", "newer libstdc"),
        ("raise ImportError('_fused.so: undefined symbol: _ZN3c104cuda')", "another PyTorch"),
        ("raise OSError('libcudart.so.12: cannot open shared object file')", "another CUDA"),
        ("raise RuntimeError('0 active drivers')", "RuntimeError: 0 active drivers.*built for this card"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(1)", "SystemExit"),
    ],
)
def test_a_failed_import_gives_its_cause_and_cure(pretend, monkeypatch, tmp_path, source, cure):
    pretend(None, nvidia(89))
    (tmp_path / "sageattention.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BackendUnavailableError, match=cure):
        attend(*inputs(), backend="sage")


def test_a_build_for_another_arch_says_what_is_missing(pretend):
    pretend("source", nvidia(90))
    del sys.modules["sageattention._qattn_sm90"]
    with pytest.raises(BackendUnavailableError, match=r"_qattn_sm90 does not import.*built for this card"):
        attend(*inputs(), backend="sage")


def no_image(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda q, k, v, out, *_: out.normal_(), "wrong numbers"),
        (lambda q, k, v, out, *_: out.fill_(torch.nan), "NaN"),
        (no_image, "no kernel image"),
    ],
)
def test_a_wrong_build_fails_its_trial_and_auto_moves_on(pretend, monkeypatch, hold_trials_here, kernel, cause):
    pretend("source", nvidia(90))
    hold_trials_here()
    setattr(sys.modules["sageattention._qattn_sm90"], stand_in.LONG_SUM, kernel)
    kept = {name: attention.dispatcher.backends[name] for name in ("sage", "exact")}
    monkeypatch.setattr(attention.dispatcher, "backends", kept)
    q, k, v = inputs()
    with pytest.raises(BackendUnavailableError, match=f"{cause}.*v2.2.0"):
        attend(q, k, v, backend="sage")
    assert error(attend(q, k, v), exact(q, k, v)) < 0.005
    assert cause in notices.recorded()[0]


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"mask": torch.ones(67, 257).tril() > 0}, {"precision": "accurate"}]
)
def test_what_sage_cannot_honour_is_declined(pretend, options):
    calls, (q, k, v) = pretend("source", nvidia(86)), inputs()
    assert torch.equal(attend(q, k, v, backend="sage", **options), attend(q, k, v, backend="exact", **options))
    assert calls == []
    assert "does not support" in notices.recorded()[0]


def test_launches_on_the_default_stream_are_ordered_with_a_side_stream(pretend, monkeypatch):
    calls = pretend("source", nvidia(90))
    side = Stream("side", calls)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: side)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    attend(*inputs(), backend="sage")
    assert calls[-3:] == ["default waits for side", f"_qattn_sm90.{stand_in.LONG_SUM}", "side waits for default"]


def test_a_view_that_spans_too_much_is_copied(monkeypatch):
    fused = torch.randn(1, 64, 3, 2, 128).bfloat16()
    assert launching.reachable(fused[:, :, 0]).data_ptr() == fused.data_ptr()
    monkeypatch.setattr(launching, "MOST_ELEMENTS", fused.numel() // 2)
    assert launching.reachable(fused[:, :, 0]).is_contiguous()


def test_importing_the_kernels_imports_no_peer():
    script = (
        "import sys, torch._dynamo, harness; before = set(sys.modules); import comfy_thyme.kernels;"
        "print({'sageattention', 'triton', 'comfy_kitchen', 'torch.utils.cpp_extension'} & set(sys.modules) - before)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert result.stdout.strip() == "set()", result.stderr


@dtypes
def test_odd_lengths_are_right_and_inputs_unchanged(sage, dtype):
    for queries, keys in [(9, 1), *((n, n) for n in (9, 31, 33, 63, 65, 127, 129, 257)), (67, 128), (1001, 503)]:
        q, k, v = inputs(sage.device, queries, keys, dtype)
        # Sage can read the copies where they are, and so could write into them.
        copies, expected = [x.transpose(1, 2).contiguous() for x in (q, k, v)], exact(q, k, v)
        assert error(attend(q, k, v, backend=sage.backend), expected) < sage.tolerance, (queries, keys)
        assert error(attend(*copies, layout="HND", backend=sage.backend).transpose(1, 2), expected) < sage.tolerance
        assert all(torch.equal(copy.transpose(1, 2), x) for copy, x in zip(copies, (q, k, v), strict=True))


def test_grouped_heads_of_64(sage):
    q, k, v = inputs(sage.device, heads=6, dim=64)
    v[:, :, 1] *= 4
    assert error(attend(q, k, v, backend=sage.backend), exact(q, k, v)) < sage.tolerance


@pytest.mark.parametrize("scale", [0.05, -0.05, 0.0])
def test_a_custom_scale(sage, scale):
    q, k, v = inputs(sage.device)
    assert error(attend(q, k, v + 1, scale=scale, backend=sage.backend), exact(q, k, v + 1, scale)) < sage.tolerance


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 1000), (torch.bfloat16, 1e5), (torch.bfloat16, 0)])
def test_a_constant_v_comes_back(sage, dtype, value):
    q, k, v = inputs(sage.device, keys=4096, dtype=dtype, batch=1)
    found = attend(q.zero_(), k, v.fill_(value), backend=sage.backend)
    torch.testing.assert_close(found, torch.full_like(found, value), rtol=0.005, atol=0)


def test_awkward_values(sage):
    q, k, v = inputs(sage.device)
    holed = v * (torch.arange(128, device=sage.device) % 2)
    for index, case in enumerate([(q * 0, k, v), (q, k * 0, v), (q, k, holed), (q, k + 30, v), (q, k, v * 1e6)]):
        assert error(attend(*case, backend=sage.backend), exact(*case)) < sage.tolerance, index


def test_prepared_keys_are_extended_overwritten_and_truncated(sage):
    q, k, v = inputs(sage.device, keys=600)
    k += 3

    def check(length):
        assert kv.length == length
        assert error(attend_prepared(q, kv), exact(q, k[:, :length], v[:, :length])) < sage.tolerance

    kv = prepare_kv(k[:, :201], v[:, :201], backend=sage.backend)
    check(201)
    kv.write(k[:, 201:330], v[:, 201:330])
    check(330)
    kv.write(k[:, 70:150].normal_(3, 1), v[:, 70:150].normal_(), 70)
    check(330)
    kv.truncate(37)
    check(37)
    kv.write(k[:, 37:], v[:, 37:].mul_(50))
    check(600)
    empty = prepare_kv(k[:, :0], v[:, :0], backend=sage.backend)
    empty.write(k, v)
    assert error(attend_prepared(q, empty), exact(q, k, v)) < sage.tolerance


@pytest.mark.parametrize("arch", [86, 89, 90])
def test_prepared_keys_are_quantised_once(pretend, arch):
    calls, (q, k, v) = pretend("stable-abi", nvidia(arch)), inputs(keys=1024)
    kv = prepare_kv(k, v, backend="sage")
    calls.clear()
    attend_prepared(q, kv)
    assert calls[:-1] == ["_fused.quant_per_warp_int8_cuda"]
    assert kv.nbytes < k.numel() * (3.01 if arch == 86 else 2.01)


def test_the_norm_and_rope_are_applied_on_the_way_in(sage):
    q, k, v = inputs(sage.device, 300, 300)
    angles = torch.rand(1, 300, 48, device=sage.device) * 6
    rope = rope_table(angles)
    norm_rope = NormRope(torch.rand(128, device=sage.device).bfloat16() + 0.5, 1e-6, rope, split_half=True)
    backend = attention.choose_for(q, k, sage.backend, "fast")
    found = backend.attend_with_norm_rope(q * 5, k * 5, v, norm_rope, norm_rope, 128**-0.5, "fast")
    assert error(found, exact(norm_rope.apply(q * 5), norm_rope.apply(k * 5), v)) < sage.tolerance


def test_a_captured_call_goes_around_sage_and_says_so(sage, monkeypatch):
    q, k, v = inputs(sage.device)
    kv = prepare_kv(k, v, backend=sage.backend)

    def both():
        return attend(q, k, v, backend=sage.backend), attend_prepared(q, kv)

    if sage.device == "cpu":
        sage.calls.clear()
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        results = both()
        assert sage.calls == []
    else:
        both()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = both()
        q.normal_()
        graph.replay()
    assert all(error(found, exact(q, k, v)) < sage.tolerance for found in results)
    assert "CUDA graph" in notices._recorded.pop()


@pytest.mark.parametrize("kind", ["fp16", "hopper", "public"])
def test_it_compiles_without_a_graph_break(pretend, kind):
    pretend("triton" if kind == "public" else "source", nvidia(86 if kind == "fp16" else 90))
    q, k, v = inputs()
    eager = attend(q, k, v, backend="sage")
    torch.compiler.reset()
    assert torch.equal(torch.compile(attend, backend="aot_eager", fullgraph=True)(q, k, v, backend="sage"), eager)


on_a_gpu = pytest.mark.parametrize("sage", [("cuda", kind) for kind in KINDS], indirect=True, ids="-".join)


@pytest.mark.gpu
@on_a_gpu
def test_a_side_stream(sage):
    attend(*inputs("cuda"), backend=sage.backend)
    with torch.cuda.stream(torch.cuda.Stream()):
        q, k, v = inputs("cuda")
        torch.cuda._sleep(100_000_000)  # a launch that does not wait reads the inputs before they exist
        q, k, v = q.flip(1), k.flip(2), v.flip(3)
        assert error(attend(q, k, v, backend=sage.backend), exact(q, k, v)) < sage.tolerance


@pytest.mark.gpu
@on_a_gpu
def test_a_causal_models_cache(sage):
    q, k, v = inputs("cuda", 2640, 15840, heads=24, key_heads=24, batch=1)
    expected = exact(q[:, ::29], k, v)
    assert error(attend_prepared(q, prepare_kv(k, v, backend=sage.backend))[:, ::29], expected) < sage.tolerance
    kv = prepare_kv(k[:, :2640], v[:, :2640], backend=sage.backend)
    for chunk in zip(k[:, 2640:].split(2640, 1), v[:, 2640:].split(2640, 1), strict=True):
        kv.write(*chunk)
    assert error(attend_prepared(q, kv)[:, ::29], expected) < sage.tolerance


@pytest.mark.gpu
@on_a_gpu
def test_views_whose_offsets_pass_32_bits(sage):
    fused = torch.empty(1, 200_064, 168, 128, dtype=torch.bfloat16, device="cuda")
    q, k, v = (fused[:, :, start : start + 2].normal_() for start in (0, 56, 112))
    found = attend(q, k, v, backend=sage.backend)
    assert error(found[:, -64:], exact(q[:, -64:], k, v)) < sage.tolerance


@pytest.mark.gpu
@on_a_gpu
def test_sages_own_quantisers_serve_without_nvrtc(sage, monkeypatch):
    monkeypatch.setattr(attention.norm_rope_kernel, "usable", lambda _: False)
    q, k, v = inputs("cuda")
    assert error(attend(q, k, v, backend=sage.backend), exact(q, k, v)) < sage.tolerance
