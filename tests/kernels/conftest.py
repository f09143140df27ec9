import json
import math

import pytest

from comfy_thyme.kernels import attention, linear, notices, trials
from comfy_thyme.kernels.attention import trial_spec as attention_spec
from comfy_thyme.kernels.linear import trial_spec as linear_spec
from comfy_thyme.kernels.trials import runner, supervisor

REAL_RESULTS = trials.results


@pytest.fixture
def fresh_dispatch(monkeypatch):
    for dispatcher in (attention.dispatcher, linear.dispatcher):
        monkeypatch.setattr(dispatcher, "_choices", {})
        monkeypatch.setattr(dispatcher, "_earlier", {})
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
