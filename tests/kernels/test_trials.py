"""How results are reached, kept and used. tests/patches/test_unsound_backends.py has the real child process."""

import itertools
import math
import os
import queue
import re
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels import advice, attention, dispatch, jit, linear, notices, trials
from comfy_thyme.kernels.attention.exact import ExactAttention
from comfy_thyme.kernels.attention.reference import ReferenceAttention
from comfy_thyme.kernels.backend import Call
from comfy_thyme.kernels.cards import Card
from comfy_thyme.kernels.dispatch import Dispatcher
from comfy_thyme.kernels.linear.reference import ReferenceLinear
from comfy_thyme.kernels.trials import TrialResult, disturbance, runner, supervisor
from harness.host import comfyui_path

CPU = torch.device("cpu")
CALL = attention.call_of(CPU, torch.bfloat16, 128, "fast")


class Quantizing(ReferenceAttention):
    name, automatic, plain, packages = "quantizing", True, False, ("its_package",)


class Whole(ExactAttention):
    name, plain = "whole", False


class Crowded(Whole):
    def attend(self, *_):
        raise torch.OutOfMemoryError


class Coarse(Whole):
    """One scale for all of V, which is right on ordinary input."""

    name, packages = "coarse", ("its_package",)

    def attend(self, q, k, v, *rest):
        step = v.float().abs().amax() / 400
        return super().attend(q, k, ((v / step).round() * step).to(v.dtype), *rest)


class Int8Linear(ReferenceLinear):
    name, plain = "int8", False

    def competes(self, card):
        return True


class LosesTheLora(Int8Linear):
    def multiply(self, rows, weight, residual, out):
        return super().multiply(rows, type(weight)(weight.codes, weight.scales, weight.bias), residual, out)


@pytest.fixture
def dispatcher_of(monkeypatch):
    monkeypatch.setattr(dispatch, "_dispatchers", {})
    return lambda *backends: Dispatcher("attention", [*backends, ExactAttention()], attention.dispatcher.spec_for)


@pytest.fixture
def in_a_new_process(hold_trials_here, monkeypatch, dispatcher_of):
    """A function that decides as a process that has just started would, and says whether that took a child."""
    hold_trials_here()
    spec, checks = attention.trial_spec.AttentionTrialSpec, attention.trial_spec.AttentionTrialSpec.checks
    monkeypatch.setattr(spec, "checks", lambda self: itertools.islice(checks(self), 1))  # the rest only take time here
    children, run_child = [], supervisor.run_child
    monkeypatch.setattr(supervisor, "run_child", lambda *args: children.append(args) or run_child(*args))

    def decide(backend=None):
        trials._known.clear()
        children.clear()
        return dispatcher_of(backend or Quantizing()).decide("auto", CALL), bool(children)

    return decide


def test_a_package_that_is_weak_on_hard_input_runs_only_if_named_or_alone(hold_trials_here, dispatcher_of, monkeypatch):
    hold_trials_here()
    monkeypatch.setattr(runner, "_seconds", lambda call, *_: {"coarse": 1, "quantizing": 2}.get(call.args[0].name, 3))
    dispatcher = dispatcher_of(Coarse(), Quantizing())
    decision = dispatcher.decide("auto", CALL)
    assert decision.chosen == "quantizing"
    assert decision.passed_over["coarse"].startswith("it is off by")
    assert dispatcher.decide("coarse", CALL).chosen == dispatcher_of(Coarse()).decide("auto", CALL).chosen == "coarse"


def test_our_own_kernel_must_be_right_on_hard_input(hold_trials_here, dispatcher_of, monkeypatch):
    hold_trials_here()
    monkeypatch.setattr(Coarse, "packages", ())
    assert "wrong numbers on a" in dispatcher_of(Coarse()).decide("auto", CALL).fallback


def test_a_later_process_decides_the_same_without_measuring(in_a_new_process):
    decision, measured = in_a_new_process()
    assert measured
    assert decision.fallback is None
    assert in_a_new_process() == (decision, False)


@pytest.mark.parametrize("change", ["torch", "card", "package", "damage", "again"])
def test_a_change_costs_one_new_measurement(in_a_new_process, monkeypatch, tmp_path, change):
    (tmp_path / "its_package.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    in_a_new_process()
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "99.0")
    elif change == "card":
        monkeypatch.setattr(dispatch, "card_of", lambda _: Card("cpu", "another"))
    elif change == "package":
        os.utime(tmp_path / "its_package.py", (0, 0))
    elif change == "damage":
        (stored,) = jit.cache_dir().glob("*.results")
        stored.write_bytes(stored.read_bytes()[:-9])
    else:
        dispatch.measure_again()
    assert [in_a_new_process()[1] for _ in range(2)] == [True, False]


def test_an_unwritable_store_costs_only_the_measurement(in_a_new_process, monkeypatch, tmp_path):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("THYME_CACHE_DIR", str(tmp_path / "a file" / "cache"))
    assert [in_a_new_process()[1] for _ in range(2)] == [True, True]
    assert ["THYME_CACHE_DIR" in message for message in notices.recorded()] == [True]


def test_a_full_card_is_not_held_against_a_backend_later(in_a_new_process):
    decision, _ = in_a_new_process(Crowded())
    assert decision.chosen == "exact"
    assert "too little free memory" in decision.fallback
    decision, measured = in_a_new_process(Whole())
    assert measured
    assert decision.fallback is None


@pytest.mark.parametrize("sign", ["busy", "full", "scattered"])
def test_times_from_a_disturbed_card_serve_one_process_only(in_a_new_process, monkeypatch, sign):
    with monkeypatch.context() as disturbed:
        times = itertools.cycle([1, 3, 3, 1, 3, 3] if sign == "scattered" else [1])  # two backends take turns
        disturbed.setattr(runner, "_seconds", lambda *_: next(times))
        if sign != "scattered":
            disturbed.setattr(disturbance, sign, lambda _: "something happened")
        assert in_a_new_process()[0].fallback is None
    assert ["timed again at the next start" in message for message in notices.recorded()] == [True]
    assert not trials.hold(list(trials._known))
    assert [in_a_new_process()[1] for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([[0.6, 0.5, 0.55]] * 8, False),
        ([[5, 0.5, 0.5]] * 8, False),  # a slow first turn, as when the clocks rise
        ([[0.5, 2, 2]] * 2 + [[0.5] * 3] * 6, False),
        ([[0.5, 2, 2]] * 3 + [[0.5] * 3] * 5, True),
        ([[1e-5, 1e-4, 1e-4]] * 8, False),
    ],
)
def test_only_many_long_calls_that_scatter_are_a_disturbance(turns, expected):
    assert bool(disturbance.scattered(turns)) == expected


@pytest.mark.parametrize(
    ("percent", "free_mib", "expected"), [(30, 900, [0, 0]), (97, 900, [1, 0]), (None, 0, [0, 1])], ids=str
)
def test_the_driver_is_asked_whether_the_card_is_busy_or_full(monkeypatch, percent, free_mib, expected):
    def rates(_, found):
        found[:] = percent or 0, 100
        return 3 * (percent is None)  # NVML_ERROR_NOT_SUPPORTED

    management = SimpleNamespace(
        nvmlInit_v2=int,
        nvmlShutdown=int,
        nvmlDeviceGetHandleByUUID=lambda uuid, _: 6 * (uuid != b"GPU-12ab"),  # NVML_ERROR_NOT_FOUND
        nvmlDeviceGetUtilizationRates=rates,
    )
    monkeypatch.setattr(jit.driver.ctypes, "CDLL", lambda _: management)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="12ab"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_mib << 20, 8 << 30))
    assert [bool(sign(torch.device("cuda", 0))) for sign in (disturbance.busy, disturbance.full)] == expected


@pytest.mark.gpu
def test_the_management_library_finds_the_card_by_pytorchs_uuid():
    assert 0 <= jit.driver.utilization(f"GPU-{torch.cuda.get_device_properties(0).uuid}") <= 100


def test_exact_is_timed_with_the_hosts_order_of_kernels(in_a_new_process, monkeypatch):
    (listed,) = re.findall(
        r"SDPA_BACKEND_PRIORITY = \[(.+?)\]", (comfyui_path() / "comfy/ops.py").read_text(), re.DOTALL
    )
    hosts = [int(getattr(runner.SDPBackend, name)) for name in re.findall(r"SDPBackend\.(\w+)", listed)]
    before, orders = torch._C._get_sdp_priority_order(), []
    monkeypatch.setattr(runner, "_seconds", lambda *_: orders.append(torch._C._get_sdp_priority_order()[:4]) or 1)
    in_a_new_process()
    assert orders[0] == orders[-1] == hosts != before[:4]
    assert torch._C._get_sdp_priority_order() == before


def test_exact_attention_that_fits_no_card_does_not_repeat_the_trial(in_a_new_process, monkeypatch):
    def attend(self, q, *rest, attend=ExactAttention.attend):
        if q.dtype == torch.bfloat16:  # not the float32 that it is checked against
            raise torch.OutOfMemoryError
        return attend(self, q, *rest)

    monkeypatch.setattr(ExactAttention, "attend", attend)
    decision, _ = in_a_new_process()
    assert (decision.chosen, decision.fallback) == ("quantizing", None)
    assert in_a_new_process() == (decision, False)


def test_sizes_are_tried_while_kernels_compile_and_a_failure_there_is_the_backends(in_a_new_process, monkeypatch):
    build = Future()

    def attend(backend, q, k, *rest):
        if k.shape[1] == attention.trial_spec.LADDER[2][-1]:
            build.set_result(None)
            raise ValueError("too long")
        return ExactAttention.attend(backend, q, k, *rest)

    monkeypatch.setattr(runner, "_start_compiling", lambda *_: [build])
    monkeypatch.setattr(runner, "wait", lambda _: build.result(timeout=0))
    monkeypatch.setattr(Whole, "attend", attend)
    decision, _ = in_a_new_process(Whole())
    assert decision.chosen == "exact"
    assert "too long" in decision.passed_over["whole"]


def test_nothing_runs_unchecked_where_no_child_starts(fresh_trials, dispatcher_of, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    decision = dispatcher_of(Whole()).decide("auto", CALL)
    assert decision.chosen == "exact"
    assert "did not start" in decision.fallback


def test_an_interrupt_ends_the_child_and_stores_nothing(fresh_trials, dispatcher_of, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    children, popen = [], supervisor.subprocess.Popen
    monkeypatch.setattr(supervisor.subprocess, "Popen", lambda *a, **k: children.append(popen(*a, **k)) or children[0])
    with pytest.raises(KeyboardInterrupt):
        dispatch.hold_trials([dispatcher_of(Whole()).trial("auto", CALL)], lambda: interrupt)
    assert children[0].poll() is not None
    assert not trials._known


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("backend", "cause"), [(Int8Linear(), None), (LosesTheLora(), "wrong numbers.*a LoRA")])
def test_a_linear_is_checked_through_its_epilogue(hold_trials_here, dispatcher_of, dtype, backend, cause):
    hold_trials_here()
    dispatcher = Dispatcher("linear", [backend, linear.EXACT], linear.dispatcher.spec_for)
    if cause is None:
        assert dispatcher.choose("int8", Call(CPU, dtype, 512)) is backend
    else:
        with pytest.raises(dispatch.BackendUnavailableError, match=cause):
            dispatcher.choose("int8", Call(CPU, dtype, 512))
    assert all(found["exact"].error < 0.006 for found in trials._known.values())


@pytest.mark.parametrize(
    ("milliseconds", "errors", "lowest", "winner"),
    [
        ((1.0, 2.0, 3.0), (0.04, 0.01, 0.0), False, "quantizing"),
        ((2.0, 3.0, 1.0), (0.04, 0.01, 0.0), False, "exact"),
        ((1.0, 1.04, 1.06), (0.04, 0.01, 0.0), False, "whole"),
        ((1.04, 1.0, 2.0), (0.011, 0.009, 0.0), False, "quantizing"),
        ((3.0, 1.0, 2.0), (0.04, 0.01, 0.0), True, "quantizing"),
    ],
)
def test_the_fastest_wins_and_in_a_near_tie_the_closer_and_smaller(
    dispatcher_of, monkeypatch, milliseconds, errors, lowest, winner
):
    def results(trial):
        rungs = math.prod(map(len, trial.spec.ladder))
        found = zip(trial.backends, milliseconds, errors, strict=True)
        return {backend.name: TrialResult(error=error, seconds=[ms] * rungs) for backend, ms, error in found}

    monkeypatch.setattr(trials, "results", results)
    decision = dispatcher_of(Quantizing(), Whole()).decide("auto", CALL._replace(lowest_memory=lowest))
    assert (decision.chosen, decision.fallback) == (winner, None)
    assert set(decision.passed_over) == {"quantizing", "whole", "exact"} - {winner}
    assert decision.speedup == milliseconds[2] / milliseconds[["quantizing", "whole", "exact"].index(winner)]


def test_a_tie_in_a_small_call_goes_to_the_one_that_is_faster_in_a_large_call(dispatcher_of, monkeypatch):
    def results(trial):
        small = math.prod(map(len, trial.spec.ladder)) - 1
        times = {"whole": [1.0] * small + [9.0], "coarse": [1.03] * small + [5.0], "exact": [2.0] * small + [20.0]}
        return {name: TrialResult(seconds=seconds) for name, seconds in times.items()}

    monkeypatch.setattr(trials, "results", results)
    assert dispatcher_of(Whole(), Coarse()).decide("auto", CALL._replace(size=(1, 1, 1, 0))).chosen == "coarse"


@given(size=st.tuples(st.integers(1, 60), st.integers(1, 40_000), st.integers(1, 40_000)))
def test_times_between_rungs_are_interpolated_and_beyond_them_held(size):
    def cost(heads, queries, keys):
        return 50 + heads * (3 * queries + 5 * keys + queries * keys)

    ladder = ((2, 16), (256, 1024, 16384), (256, 4096, 16384))
    result = TrialResult(seconds=[cost(*rung) for rung in itertools.product(*ladder)])
    held = [max(rungs[0], min(value, rungs[-1])) for rungs, value in zip(ladder, size, strict=True)]
    assert result.seconds_at(ladder, size) == pytest.approx(cost(*held))
    assert result.seconds_at(ladder, ()) == cost(16, 16384, 16384)


def test_a_crashed_childs_last_words_are_its_error_and_not_its_stack_trace():
    lines = queue.SimpleQueue()
    for line in (
        b"terminate called after throwing an instance of 'c10::AcceleratorError'\n",
        b"  what():  CUDA error: device-side assert triggered\n",
        b"CUDA kernel errors might be asynchronously reported at some other API call\n",
        b"frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x9d\n",
        b"",
    ):
        lines.put(line)
    assert supervisor._listen(lines, supervisor._Hearing([], None)).endswith("device-side assert triggered")


def test_more_heads_than_were_timed_count_as_more_queries():
    spec = attention.dispatcher.spec_for(attention.call_of(torch.device("cpu"), torch.bfloat16, 128, "fast"))
    most = spec.ladder[0][-1]
    assert spec.on_ladder((2 * most, 4096, 512, 1))[1:] == (8192, 512, 1)
    assert spec.on_ladder((1, 4096, 512, 1)) == (1, 4096, 512, 1)


def test_a_backend_that_was_bound_by_python_does_not_win_beyond_the_ladder():
    ladder, size = ((3, 24), (4096, 16384)), (40, 32760)
    exact, flat = TrialResult(seconds=[20, 25, 48, 178]), TrialResult(seconds=[420, 425, 430, 434])
    assert exact.seconds_at(ladder, size) < flat.seconds_at(ladder, size)


@pytest.mark.parametrize(
    ("card", "cure"),
    [(Card("cuda", "GTX 1080", 61), "RTX 30"), (Card("hip", "Radeon"), "ROCm build"), (Card("mps", "MPS"), "bypass")],
)
def test_a_card_without_our_kernels_gets_advice(card, cure):
    assert cure in advice.advice(card)
    assert advice.advice(Card("cuda", "RTX 3060", 86)) is None


@pytest.mark.parametrize(("cuda", "cure"), [("13.0", "12.4 at most.*13.0: update the driver"), (None, "CUDA build")])
def test_a_card_that_pytorch_cannot_see_gets_its_cure(monkeypatch, cuda, cure):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(jit.driver, "newest_cuda", lambda: (12, 4))
    with pytest.raises(dispatch.BackendUnavailableError, match=cure):
        attention.dispatcher.require("thyme", CPU)


def test_mps_gets_plain_pytorch_and_no_trial(fresh_dispatch, monkeypatch):
    monkeypatch.setattr(dispatch, "card_of", lambda _: Card("mps", "MPS"))
    for dispatcher, call in ((attention.dispatcher, CALL), (linear.dispatcher, CALL._replace(width=256))):
        assert dispatcher.trial("auto", call) is None
        assert dispatcher.choose("auto", call).name == "exact"
    assert ["Apple GPUs" in message for message in notices.recorded()] == [True, True]
