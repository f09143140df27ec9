import collections
import importlib
import os
import sys
from pathlib import Path

import hypothesis
import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # each worker has one core

# Importing the harness registers `comfy_thyme`, and takes the root off the path again. It comes before PyTorch,
# whose allocator it chooses.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
harness_host = importlib.import_module("harness.host")

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


GPU = harness_host.torch.cuda.is_available()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Workers would fight for a card's memory, and disturb each other's trials."""
    return 0 if GPU else min(os.cpu_count(), 4)


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and not GPU:
        item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
    reasons = "".join(mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    if {"checkout", "wrapper"} & set(item.fixturenames) or "needs THYME_" in reasons:
        item.add_marker("peers")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("skipped")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:5}  {reason}")


@pytest.fixture(scope="session", autouse=True)
def scratch_kernel_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless THYME_CACHE_DIR asks for a particular one."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ.setdefault("THYME_CACHE_DIR", str(shared / "thyme-cache"))


@pytest.fixture(scope="session")
def host():
    """A real ComfyUI with the pack installed. `host.module("patches.models.wan")` reaches the copy that it loaded."""
    return harness_host.start()


@pytest.fixture
def notices(host, monkeypatch):
    """A function that gives everything that Thyme has told the user in this test."""
    module = host.module("kernels.notices")
    monkeypatch.setattr(module, "_recorded", [])
    return lambda: "\n".join(module.recorded())
