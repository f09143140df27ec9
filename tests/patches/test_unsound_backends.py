import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from harness.compare import relative_error
from harness.measure import GPU

REASONS = {
    "RaisesAtImport": "raised OSError: DLL load failed",
    "Aborts": "crashed with status",
    "Hangs": "hung for 2 s",
    "PoisonsTheContext": "device-side assert" if GPU else "raised IndexError",
    "GivesNan": "NaN or Inf",
    "LooksRight": "wrong numbers on ragged views",
    "WritesIntoK": "wrote into its input",
}


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """On the import path, and so on the child's."""
    folder = tmp_path / "Mes Téléchargements"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("THYME_CACHE_DIR", str(folder / "cache"))
    return folder


@pytest.fixture
def only_candidates(host, monkeypatch):
    """A function that leaves attention these backends and exact, with nothing known of them."""
    dispatcher = host.module("kernels.attention").dispatcher
    monkeypatch.setattr(host.module("kernels.trials"), "_known", {})
    monkeypatch.setattr(host.module("kernels.attention.trial_spec"), "LADDER", ((2,), (32,), (32,), (0, 1)))
    monkeypatch.setattr(host.module("kernels.linear").dispatcher, "trial", lambda *_: None)

    def choose(backends):
        named = {backend.name: backend for backend in (*backends, dispatcher.backends["exact"])}
        for name, value in {"backends": named, "_choices": {}}.items():
            monkeypatch.setattr(dispatcher, name, value)

    return choose


def test_each_is_rejected_with_its_reason_and_sampling_finishes_right(
    host, thyme, notices, monkeypatch, folder, only_candidates
):
    import comfy.utils

    shutil.copy(Path(__file__).with_name("unsound_backends.py"), folder)
    monkeypatch.setenv("THYME_TEST_PACK", host.module("kernels").__name__.rpartition(".")[0])
    classes = importlib.import_module("unsound_backends")
    only_candidates(getattr(classes, name)() for name in (*REASONS, "Sound"))
    for hidden in ("logging", "timeit", "cProfile", "torch", "numpy"):  # as another pack's own files may be called
        (folder / f"{hidden}.py").write_text("raise SystemExit('This is not the module that was meant')")
    progress = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *_, **__: progress.append(value / total))

    model = host.node("ThymeSagePatch", thyme.model("wan"))
    assert relative_error(thyme.sample(model), thyme.stock("wan")) < 0.002

    report = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]
    for name, reason in REASONS.items():
        assert re.search(rf"{name} \([^;]*{reason}", notices())
        assert re.search(rf"not {name}: .*{reason}", report)
    assert re.search(r"Sound ran|not Sound: it (takes|is as fast)", report)
    assert any(0 < share < 1 for share in progress)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("raise ModuleNotFoundError(\"No module named 'triton'\", name='triton')", "triton-windows"),
        ("raise RuntimeError('0 active drivers')", "RuntimeError: 0 active drivers"),
        ("import faulthandler; faulthandler._read_null()", "crashed with status (-11|0xc0000005).*install a Sage"),
    ],
    ids=["no Triton", "raises", "kills the process"],
)
def test_a_broken_sageattention_costs_only_itself(host, thyme, monkeypatch, folder, only_candidates, source, told):
    (folder / "sageattention.py").write_text(source)
    monkeypatch.delitem(sys.modules, "sageattention", raising=False)  # or the child takes an installed one
    card = host.module("kernels.cards").Card("hip", "a Radeon")  # so that no kernel of ours is compiled
    monkeypatch.setattr(host.module("kernels.dispatch"), "card_of", lambda _: card)
    only_candidates([host.module("kernels.attention.sage").SageHipAttention()])
    model = thyme.load("wan")
    model.set_model_compute_dtype(torch.bfloat16)
    patched = host.node("ThymeSagePatch", model)
    assert relative_error(thyme.sample(patched), thyme.sample(model)) < 0.01
    assert re.search(f"not sage: .*{told}", host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(patched)[1])
