import json
import math

import pytest
import torch

from comfy_thyme.kernels import attend, attention, linear, notices, trials
from comfy_thyme.kernels.attention import trial_spec as attention_spec
from comfy_thyme.kernels.linear import trial_spec as linear_spec
from comfy_thyme.kernels.trials import disturbance, runner, supervisor
from harness.compare import exact_attention, relative_error

REAL_RESULTS = trials.results


class Mode:
    def __init__(self, backend, precision, error):
        self.options, self.error = {"backend": backend, "precision": precision}, error
        self.device = "cpu" if backend == "reference" else "cuda"

    def qkv(self, queries, keys=None, heads=2, key_heads=None, dim=128, batch=1, dtype=torch.bfloat16):
        generator = torch.Generator(self.device).manual_seed(queries)
        sizes = [(queries, heads), *[(queries if keys is None else keys, key_heads or heads)] * 2]
        return [torch.randn(batch, *size, dim, generator=generator, device=self.device).to(dtype) for size in sizes]

    def check(self, q, k, v, error=None, **options):
        result = attend(q, k, v, **self.options, **options)
        assert relative_error(result, exact_attention(q, k, v, **options)) < (error or self.error)


# Few keys or queries leave a measured error a few percent of noise, hence a little more than 0.040 for FP8.
OURS = [
    pytest.param(Mode(*mode), marks=pytest.mark.gpu, id="-".join(mode[:2]))
    for mode in (
        ("thyme", "fast", 0.043),
        ("thyme", "accurate", 0.02),
        ("thyme-mma", "fast", 0.02),
        ("thyme-mma-small", "fast", 0.02),
    )
]
MODES = [
    pytest.param(Mode("reference", "fast", 0.043), id="reference-fast"),
    pytest.param(Mode("reference", "accurate", 0.02), id="reference-accurate"),
    *OURS,
]


@pytest.fixture(scope="session", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="session", params=OURS)
def gpu_mode(request):
    return request.param


@pytest.fixture(scope="session", params=OURS[1:])
def integer_mode(request):
    return request.param


@pytest.fixture
def fresh_dispatch(monkeypatch):
    for dispatcher in (attention.dispatcher, linear.dispatcher):
        monkeypatch.setattr(dispatcher, "_choices", {})
    monkeypatch.setattr(notices, "_recorded", [])


@pytest.fixture
def waive_trials(monkeypatch):
    """For a card that is only described, which a child would not find: all pass, and the earlier is the faster."""

    def results(trial):
        rungs = math.prod(map(len, trial.spec.ladder))
        return {
            backend.name: trials.TrialResult(backend.unavailable(trial.card), seconds=[2.0**place] * rungs)
            for place, backend in enumerate(trial.backends)
        }

    return lambda: monkeypatch.setattr(trials, "results", results)


@pytest.fixture
def fresh_trials(monkeypatch, tmp_path, fresh_dispatch):
    """No result is known or stored, and the ladders are short enough for a CPU."""
    monkeypatch.setenv("THYME_CACHE_DIR", str(tmp_path / "mes données" / "cache"))
    monkeypatch.setattr(trials, "_known", {})
    monkeypatch.setattr(attention_spec, "LADDER", ((2,), (32,), (32, 64), (0, 1)))
    monkeypatch.setattr(linear_spec, "LADDER", ((256,), (8, 16)))
    monkeypatch.setattr(linear_spec, "CHUNK_ROWS", 8)
    monkeypatch.setattr(disturbance, "_LONG_SECONDS", 0.5)  # other work on this CPU is no busy card


@pytest.fixture
def hold_trials_here(monkeypatch, request):
    """Real trials, but in this process, where the stand-ins are."""

    def run_child(asked, hearing):
        runner.examine(asked, lambda *message: hearing.hear(*json.loads(json.dumps(message))))
        return "ended"

    def arrange():
        request.getfixturevalue("fresh_trials")
        monkeypatch.setattr(trials, "results", REAL_RESULTS)
        monkeypatch.setattr(supervisor, "run_child", run_child)
        monkeypatch.setattr(runner, "_start_compiling", lambda *_: [])

    return arrange
