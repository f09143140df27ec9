import json
import math

import pytest

from comfy_thyme.kernels import attention, linear, notices, trials
from comfy_thyme.kernels.attention import exam as attention_exam
from comfy_thyme.kernels.linear import exam as linear_exam
from comfy_thyme.kernels.trials import examiner, supervisor

REAL_VERDICTS = trials.verdicts


@pytest.fixture
def fresh_dispatch(monkeypatch):
    for dispatcher in (attention.dispatcher, linear.dispatcher):
        monkeypatch.setattr(dispatcher, "_choices", {})
        monkeypatch.setattr(dispatcher, "_earlier", {})
    monkeypatch.setattr(notices, "_recorded", [])


@pytest.fixture
def waive_trials(monkeypatch):
    """For a card that is only described, which a child would not find: all pass, and the earlier is the faster."""

    def verdicts(trial):
        rungs = math.prod(map(len, trial.exam.ladder))
        return {
            backend.name: trials.Verdict(backend.unavailable(trial.card), seconds=[2.0**place] * rungs)
            for place, backend in enumerate(trial.backends)
        }

    return lambda: monkeypatch.setattr(trials, "verdicts", verdicts)


@pytest.fixture
def fresh_trials(monkeypatch, tmp_path, fresh_dispatch):
    """No verdict is known or stored, and the ladders are short enough for a CPU."""
    monkeypatch.setenv("THYME_CACHE_DIR", str(tmp_path / "mes données" / "cache"))
    monkeypatch.setattr(trials, "_known", {})
    monkeypatch.setattr(attention_exam, "LADDER", ((2,), (32,), (32, 64), (0, 1)))
    monkeypatch.setattr(linear_exam, "LADDER", ((256,), (8, 16)))
    monkeypatch.setattr(linear_exam, "CHUNK_ROWS", 8)


@pytest.fixture
def hold_trials_here(monkeypatch, request):
    """Real trials, but in this process, where the stand-ins are."""

    def run_child(asked, hearing):
        examiner.examine(asked, lambda *message: hearing.hear(*json.loads(json.dumps(message))))
        return "ended"

    def arrange():
        request.getfixturevalue("fresh_trials")
        monkeypatch.setattr(trials, "verdicts", REAL_VERDICTS)
        monkeypatch.setattr(supervisor, "run_child", run_child)
        monkeypatch.setattr(examiner, "_start_compiling", lambda *_: [])

    return arrange
