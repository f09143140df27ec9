"""ComfyUI's server and frontend, with small generated models under the published file names."""

import shutil

import pytest

from harness import examples, frontend, server


@pytest.fixture(scope="module")
def base(host, tmp_path_factory):
    if shutil.which("chromium") is None:
        pytest.skip("needs Chromium, as `chromium` on PATH")
    base = tmp_path_factory.mktemp("comfyui")
    examples.furnish(base)
    return base


@pytest.fixture(scope="module")
def shared_ui(base):
    with server.serve(base) as address, frontend.browse(address) as ui:
        yield ui


@pytest.fixture
def ui(shared_ui):
    yield shared_ui
    # A dialog or a menu that a failure left open would fail every later test.
    shared_ui.page.keyboard.press("Escape")
    shared_ui.page.evaluate("LiteGraph.closeAllContextMenus(window)")
