import importlib
import re
import shutil
from pathlib import Path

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


def test_each_is_rejected_with_its_reason_and_sampling_finishes_right(host, thyme, notices, monkeypatch, tmp_path):
    import comfy.utils

    folder = tmp_path / "Mes Téléchargements"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("unsound_backends.py"), folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("THYME_TEST_PACK", host.module("kernels").__name__.rpartition(".")[0])
    monkeypatch.setenv("THYME_CACHE_DIR", str(folder / "cache"))
    classes, dispatcher = importlib.import_module("unsound_backends"), host.module("kernels.attention").dispatcher
    backends = {name: getattr(classes, name)() for name in (*REASONS, "Sound")} | {"exact": classes.Exact()}
    for name, value in {"backends": backends, "_choices": {}, "_earlier": {}}.items():
        monkeypatch.setattr(dispatcher, name, value)
    monkeypatch.setattr(host.module("kernels.attention.exam"), "LADDER", ((2,), (32,), (32,), (0, 1)))
    monkeypatch.setattr(host.module("kernels.linear").dispatcher, "trial", lambda *_: None)
    progress = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *_, **__: progress.append(value / total))

    model = host.node("ThymeSagePatch", thyme.model("wan"))
    assert relative_error(thyme.sample(model), thyme.stock("wan")) < 0.002

    report = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]
    for name, reason in REASONS.items():
        assert re.search(rf"{name} \([^()]*{reason}", notices())
        assert re.search(rf"not {name}: .*{reason}", report)
    assert re.search(r"Sound ran|not Sound: it (takes|is as fast)", report)
    assert any(0 < share < 1 for share in progress)
