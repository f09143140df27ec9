import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from comfy_thyme.kernels import jit, notices
from comfy_thyme.kernels.attention.norm_rope_kernel import mean_square_variant
from comfy_thyme.kernels.cards import Card
from comfy_thyme.kernels.jit import nvrtc
from comfy_thyme.kernels.linear import gemm, quantize
from harness import ROOT

SMALL = mean_square_variant(torch.float16, 64)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache à moi"
    monkeypatch.setenv("THYME_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def compilations(monkeypatch):
    names, compile_cubin = [], nvrtc.compile_cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda name, *rest: names.append(name) or compile_cubin(name, *rest))
    return names


def test_a_variant_is_compiled_once_for_each_arch(cache, compilations):
    first = jit.build(SMALL, 86)
    assert first.image.startswith(b"\x7fELF")
    assert jit.build(SMALL, 86) == first
    assert len(compilations) == 1
    assert jit.build(SMALL, 89).image != first.image
    assert jit.build(mean_square_variant(torch.bfloat16, 64), 86).image != first.image


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + b"!" + b[-8:]])
def test_a_damaged_file_is_rebuilt(cache, compilations, damage):
    first = jit.build(SMALL, 86)
    (stored,) = cache.iterdir()
    stored.write_bytes(damage(stored.read_bytes()))
    assert jit.build(SMALL, 86).image == jit.build(SMALL, 86).image == first.image
    assert len(compilations) == 2


def test_an_unwritable_cache_costs_only_a_notice(cache):
    cache.write_text("a file where the folder should be")
    assert jit.build(SMALL, 86).registers > 0
    assert any("THYME_CACHE_DIR" in message for message in notices.recorded())


@pytest.fixture
def home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE", "THYME_TEST_FOLDER"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(notices, "_recorded", [])
    return tmp_path


@pytest.mark.parametrize("typed", ["~/a b", '"~/a b" ', "$THYME_TEST_FOLDER/a b", "${THYME_TEST_FOLDER}/a b/"])
def test_the_caches_folder_may_be_typed_as_for_a_shell(home, monkeypatch, typed):
    monkeypatch.setenv("THYME_CACHE_DIR", typed)
    assert (jit.cache_dir(), notices.recorded()) == (home / "a b", [])


@pytest.mark.parametrize("typed", ["~no_such_user/cache", "$THYME_UNSET/cache", r"%THYME_UNSET%\cache"])
def test_a_folder_that_cannot_be_expanded_costs_a_notice(home, monkeypatch, typed):
    monkeypatch.setenv("THYME_CACHE_DIR", typed)
    jit.cache.write("name", b"content")
    assert (jit.cache.read("name"), jit.cache_dir()) == (b"content", home / ".cache" / "thyme")
    assert ["THYME_CACHE_DIR" in message for message in notices.recorded()] == [True]


def test_a_load_on_a_full_card_first_takes_back_what_pytorch_keeps(cache, monkeypatch):
    freed = []

    def function(*_):
        if not freed:
            raise jit.KernelError("cuModuleLoadData failed with CUDA error 2: out of memory")
        return "loaded"

    monkeypatch.setattr(jit.driver, "Function", function)
    monkeypatch.setattr(jit.launcher, "card_of", lambda _: Card("cuda", "a card", 86))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    assert jit.load.__wrapped__(SMALL, torch.device("cuda", 0)) == "loaded"


@pytest.mark.exhaustive
def test_two_processes_never_see_each_others_partial_writes(cache):
    script = """
import sys
sys.path.insert(0, sys.argv[1])
import harness
from comfy_thyme.kernels import notices
from comfy_thyme.kernels.jit import cache
print(flush=True), input()
for round in range(150):
    cache.write("shared", bytes([round]) * 300_000)
    stored = cache.read("shared")
    missed = stored is None and sys.platform == "win32"  # where a file cannot be opened while it is replaced
    assert missed or stored == stored[:1] * 300_000
assert not notices.recorded()
"""
    command, pipes = [sys.executable, "-c", script, ROOT], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            process.stdin.write(b"\n")
            process.stdin.flush()
    assert (first.returncode, second.returncode) == (0, 0)
    assert [path.name for path in cache.iterdir()] == ["shared"]
    assert len(jit.cache.read("shared")) == 300_000


def test_a_file_that_another_process_is_reading_costs_no_notice(cache, home):
    jit.cache.write("name", b"content")
    with (cache / "name").open("rb"):  # on Windows, it cannot be replaced meanwhile
        jit.cache.write("name", b"content")
    assert (jit.cache.read("name"), notices.recorded()) == (b"content", [])
    assert [path.name for path in cache.iterdir()] == ["name"]


def test_a_failed_build_gives_the_compilers_reason(cache):
    with pytest.raises(jit.KernelError, match="on gemm_hopper"):
        jit.build(gemm.variant("thyme", torch.float16), 86)


def test_spills_are_seen(cache, monkeypatch):
    kernel = gemm.variant("thyme-mma", torch.float16)
    assert jit.build(kernel, 86).spill_bytes == 0
    monkeypatch.setitem(gemm.MMA_TILES, "thyme-mma", gemm.MmaTile(256, 256, 64, 3))  # 128 registers a thread
    assert jit.build(gemm.variant.__wrapped__("thyme-mma", torch.float16), 86).spill_bytes > 0


def test_an_arch_that_nvrtc_does_not_know_names_the_cure():
    assert jit.compiler_fault(86) is None
    assert "newer CUDA" in jit.compiler_fault(990)


def test_a_launch_takes_the_context_and_the_stream_of_its_own_device(cache, monkeypatch):
    """The nearest to a second GPU: a driver that keeps a stack of contexts, in which device 0's is current."""
    stack, launches = [100], []

    def call(function, *arguments):
        if function == "cuDeviceGet":
            arguments[0]._obj.value = arguments[1]
        elif function == "cuDevicePrimaryCtxRetain":
            arguments[0]._obj.value = 100 + arguments[1].value
        elif function == "cuCtxGetCurrent":
            arguments[0]._obj.value = stack[-1]
        elif function == "cuCtxPushCurrent_v2":
            stack.append(arguments[0].value)
        elif function == "cuCtxPopCurrent_v2":
            stack.pop()
        elif function in ("cuModuleLoadData", "cuLaunchKernel"):
            launches.append((stack[-1], arguments[8].value if function == "cuLaunchKernel" else None))

    monkeypatch.setattr(jit.driver, "_call", call)
    monkeypatch.setattr(jit.driver, "context", jit.driver.Context)
    monkeypatch.setattr(jit.launcher, "load", jit.launcher.load.__wrapped__)
    monkeypatch.setattr(jit.launcher, "card_of", lambda _: Card("cuda", "a card", 86))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 200 + index, raising=False)
    jit.launch(quantize.variant(torch.float16), torch.device("cuda", 1), (1,), [0])
    assert (launches, stack) == ([(101, None), (101, 201)], [100])


@pytest.fixture
def launched(monkeypatch):
    """What reaches the driver, with a tensor map's description in place of its bytes."""
    found = []
    monkeypatch.setattr(jit.launcher, "load", lambda variant, _: SimpleNamespace(launch=lambda *a: found.append(a)))
    monkeypatch.setattr(jit.driver, "tensor_map", lambda *description: description)
    return found


def test_a_launcher_runs_again_only_for_new_shapes_or_copies(launched):
    worked_out = []

    @jit.replay.replayed
    def launcher(x):
        worked_out.append(x.shape)
        jit.launch(quantize.variant(torch.float16), x.device, x.shape, [x.contiguous()[-1]])

    x, y = torch.zeros(2, 2, 4)
    for each in (x, y, x[:1], x, x.T, x.T):
        launcher(each)
    assert [shape[:2] for shape, _ in launched] == [(2, 4), (2, 4), (1, 4), (2, 4), (4, 2), (4, 2)]
    assert [struct.unpack("q", fields)[0] for _, fields in launched[:2]] == [x[1].data_ptr(), y[1].data_ptr()]
    assert worked_out == [(2, 4), (1, 4), (4, 2), (4, 2)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(calls=st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), min_size=2, max_size=6))
def test_a_replay_launches_what_the_launcher_would_however_the_arguments_alias(launched, calls):
    def launcher(a, b, c):
        fields = a, 7, b[1], None, 0.5, c, c.stride(0)
        jit.launch(quantize.variant(torch.float16), a.device, (1,), fields, jit.launcher.TensorMap(b, 128))

    replayed, pool = jit.replay.replayed(launcher), [*torch.zeros(2, 2, 4), torch.zeros(2, 4), torch.zeros(2, 4)]
    for call in calls:
        for each in (launcher, replayed):
            each(*(pool[at] for at in call))
        assert launched[-1] == launched[-2]
