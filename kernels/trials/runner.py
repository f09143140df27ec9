"""The child's side of a trial. It names each backend before it launches it, so that a crash can be blamed."""

import contextlib
import inspect
import itertools
import json
import math
import os
import pickle
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..backend import TENSOR_CORE_ARCHS, Backend
from ..cards import Card
from ..jit import KernelError, build, compiler_fault, is_out_of_memory
from ..notices import summary
from . import disturbance
from .result import TrialResult
from .spec import Check, TrialSpec

MARK = "\x1ethyme "  # starts each message, among whatever else is printed
NO_ROOM = "the card had too little free memory to check it; close other programs that use the card, and run again"

# ComfyUI's order. Where flash attention is missing, as on Windows, PyTorch's own would take a slower kernel than cuDNN.
HOSTS_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_TURNS = 3
_BURST_SECONDS = 0.001  # short calls are timed in a row, as a model queues them

Send = Callable[..., None]


def serve(request: bytes) -> None:
    examine(request, lambda *message: print(f"\n{MARK}{json.dumps(message)}", flush=True))


def examine(request: bytes, send: Send) -> None:
    """Sends (kind, trial, backend or None, content): "begin" with the share done, "result", and "disturbed"."""
    trials = pickle.loads(request)
    for device in {spec.call.device for _, spec, _, _ in trials}:
        _report(send, disturbance.busy(device) or disturbance.full(device))
    with torch.inference_mode(), _exact_as_the_host_has_it(), ThreadPoolExecutor(os.cpu_count()) as compilers:
        builds = _start_compiling(compilers, [(spec, card) for _, spec, card, _ in trials])
        for number, spec, card, pickled in trials:
            with torch.cuda.device(spec.call.device if spec.call.device.type == "cuda" else -1):
                _Runner(number, spec, card, send).examine(pickled, builds)


def _report(send: Send, disturbed_by: str | None) -> None:
    if disturbed_by:
        send("disturbed", 0, None, disturbed_by)


def _exact_as_the_host_has_it() -> contextlib.AbstractContextManager[Any]:
    if torch.cuda.is_available():  # on Hopper, PyTorch's first call puts cuDNN in front, whatever was asked
        F.scaled_dot_product_attention(*torch.zeros(3, 1, 1, 1, 8, device="cuda"))
    ordered = "set_priority" in inspect.signature(sdpa_kernel).parameters  # since PyTorch 2.6
    return sdpa_kernel(HOSTS_ORDER, set_priority=True) if ordered else contextlib.nullcontext()


def _start_compiling(compilers: Executor, specs: list[tuple[TrialSpec, Card]]) -> list[Future[Any]]:
    compilable = [
        (spec, card.arch) for spec, card in specs if card.arch in TENSOR_CORE_ARCHS and not compiler_fault(card.arch)
    ]
    # A failure comes up again when a backend loads the kernel, and is then that backend's.
    wanted = dict.fromkeys((variant, arch) for spec, arch in compilable for variant in spec.variants(arch))
    return [compilers.submit(build, *each) for each in wanted]


class _Runner:
    def __init__(self, number: int, spec: TrialSpec, card: Card, send: Send) -> None:
        self.number, self.spec, self.card, self.send = number, spec, card, send
        self.share_done = 0.0
        self.standing: dict[str, Backend] = {}  # launched, and not yet found wrong
        self.found: dict[str, TrialResult] = {}
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.turns: list[list[float]] = []

    def examine(self, pickled: dict[str, bytes], builds: list[Future[Any]]) -> None:
        self._begin(None)
        checks = list(self.spec.checks())
        # Ours come first in the list. The others take seconds to import, and meanwhile ours compile.
        for name, backend in reversed(pickled.items()):
            with self._blaming(name):
                self._admit(pickle.loads(backend), checks)
            self.share_done += 0.5 / len(pickled)
        sizes = list(itertools.product(*self.spec.ladder))
        for size in itertools.takewhile(lambda _: not all(each.done() for each in builds), sizes):
            self._begin(None)
            self._rehearse(self.spec.workload(size))
        self._begin(None)
        wait(builds)  # a busy CPU would skew the times
        for size in sizes:
            self._begin(None)
            self._time(self.spec.workload(size))
            self.share_done += 0.5 / len(sizes)
        _report(self.send, disturbance.scattered(self.turns))
        for name in self.standing:
            self._judge(name, self.found[name]._replace(seconds=self.seconds[name]))

    def _admit(self, backend: Backend, checks: list[Check]) -> None:
        if cause := backend.unavailable(self.card):
            self._judge(backend.name, TrialResult(cause))
            return
        backend.load(self.spec.call)
        self.standing[backend.name] = backend
        errors = [(check, _error(backend, check)) for check in checks]
        weak = (f"it is off by {error:.0%} on {check.name}" for check, error in errors if error > check.bound)
        largest = max(error for check, error in errors if not check.hard)
        self.found[backend.name] = TrialResult(error=largest, weakness=next(weak, None))

    def _rehearse(self, workload: Callable[[Any], object]) -> None:
        """Fills the wait for the compilers: cuDNN plans for each new size, which takes longer than to time it."""
        for name, backend in list(self.standing.items()):
            with self._blaming(name):
                workload(backend)

    def _time(self, workload: Callable[[Any], object]) -> None:
        """In turns, so that all meet the same clocks and heat."""
        turns: dict[str, list[float]] = {name: [] for name in self.standing}
        for _ in range(_TURNS):
            for name, backend in list(self.standing.items()):
                with self._blaming(name):
                    repeats = max(1, int(_BURST_SECONDS / min(turns[name], default=math.inf)))
                    turns[name].append(_seconds(partial(workload, backend), repeats, self.spec.call.device))
        for name in self.standing:
            self.seconds[name].append(min(turns[name]))
            self.turns.append(turns[name])
        _report(self.send, disturbance.full(self.spec.call.device))

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        self._wait()
        self._begin(name)
        try:
            yield
        except (Exception, SystemExit) as failure:
            launched = self.standing.pop(name, None)
            if is_out_of_memory(failure):
                # Without a fused kernel, PyTorch's attention fits on no card. On a full one, the others fail too.
                self._judge(name, TrialResult(NO_ROOM, failed=True, lasting=bool(launched and launched.plain)))
            else:
                cause = str(failure) if isinstance(failure, KernelError) else f"it raised {summary(failure)}"
                self._judge(name, TrialResult(f"{cause}; {launched.cure}" if launched else cause, failed=True))
            self._wait()  # raises if the context is poisoned, and the parent then starts another child

    def _wait(self) -> None:
        torch.get_device_module(self.spec.call.device).synchronize()

    def _begin(self, name: str | None) -> None:
        self.send("begin", self.number, name, self.share_done)

    def _judge(self, name: str, result: TrialResult) -> None:
        self.send("result", self.number, name, result)


def _seconds(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Behind a first call, as in a model, where the card is still busy while the next call is launched."""
    call()
    if device.type == "cpu":
        return timeit.timeit(call, number=repeats) / repeats
    start, end = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / repeats


def _error(backend: Backend, check: Check) -> float:
    originals = [x.clone() for x in check.inputs]
    try:
        found = check.run(backend)
        # A fault must come up here: in a call that frees a tensor, cudaMallocAsync aborts without naming it.
        torch.get_device_module(found.device).synchronize()
        found = found.float().cpu()
        if not all(map(torch.equal, check.inputs, originals)):
            raise KernelError(f"it wrote into its input, on {check.name}")
    finally:
        with contextlib.suppress(RuntimeError):  # a poisoned context must not hide the first failure
            for x, original in zip(check.inputs, originals, strict=True):
                x.copy_(original)
    if not found.isfinite().all():
        raise KernelError(f"it gave NaN or Inf, on {check.name}")
    error = ((found - check.expected).norm() / check.expected.norm()).item()
    if error > check.bound and not (check.hard and backend.packages):
        raise KernelError(
            f"it gave wrong numbers on {check.name}, off by {error:.1%} where {check.bound:.1%} is allowed"
        )
    return error
