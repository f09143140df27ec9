"""ComfyUI's frontend in Chromium, and what the tests do in it."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from playwright.sync_api import ElementHandle, Page, Route, sync_playwright

from . import examples
from .server import PACK_FOLDER

Box = list[float]  # left, top, right and bottom, in the graph's units

TEXT_BOX = 'widgets?.find((widget) => widget.name === "thyme_text")'
_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_LAPTOP = {"width": 1366, "height": 768}
_NODES_2 = "Comfy.VueNodes.Enabled"
# Without a GPU, drawing is most of the tests' time.
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "LiteGraph.Canvas.MaximumFps": 5,
    _NODES_2: False,
}
_RUN = """(ending) => new Promise((resolve, reject) => {
    for (const event of ["execution_success", "execution_error", "execution_interrupted"]) {
        const end = ({ detail }) => (event === ending ? resolve() : reject(Error(event + JSON.stringify(detail))));
        app.api.addEventListener(event, end, { once: true });
    }
    app.queuePrompt(0).then(() => {
        if (Object.keys(app.lastNodeErrors ?? {}).length) reject(Error(JSON.stringify(app.lastNodeErrors)));
    });
    setTimeout(() => reject(Error("The workflow did not finish")), 240000);
})"""
_SHOW = "(id) => { app.canvas.ds.scale = 0.7; app.canvas.centerOnNode(app.graph.getNodeById(id)) }"
# The canvas knows a node's size only if it draws the node itself. Nodes 2.0 makes elements, which grow to fit.
_BOXES = """async () => {
    app.canvas.draw(true, true);
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    return app.graph.nodes.map((node) => {
        const [left, top] = [node.pos[0], node.pos[1] - LiteGraph.NODE_TITLE_HEIGHT];
        const element = LiteGraph.vueNodesMode && document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
        const [width, height] = element ? [element.offsetWidth, element.offsetHeight] : node.getBounding().slice(2);
        return [`${node.title} #${node.id}`, [left, top, left + width, top + height]];
    });
}"""


class Frontend:
    def __init__(self, page: Page) -> None:
        self.page = page

    def open(self, example: str) -> None:
        workflow = self.page.request.get(quote(f"/api/workflow_templates/{PACK_FOLDER}/{example}.json")).json()
        script = "async ([workflow, name]) => { await app.loadGraphData(workflow, true, true, name) }"
        self.page.evaluate(script, [workflow, example])
        self.page.evaluate("app.canvas.draw(true, true)")  # until then no node has bounds, so every group is empty

    def run(self, ending: str = "execution_success") -> None:
        self.page.evaluate(_RUN, ending)

    def last_run(self) -> dict[str, Any]:
        """The server's record of it."""
        self.page.wait_for_function("app.ui.lastQueueSize === 0")  # it is written after the run's last event
        (entry,) = self.page.request.get("/api/history?max_items=1").json().values()
        return entry

    def set_input(self, kind: str, name: str, value: Any) -> None:
        script = """([kind, name, value]) => {
            app.graph.findNodesByType(kind)[0].widgets.find((widget) => widget.name === name).value = value;
        }"""
        self.page.evaluate(script, [kind, name, value])

    def text_boxes(self) -> Iterator[ElementHandle]:
        """Those of Thyme's nodes, each scrolled into view in its turn."""
        for node in self.page.evaluate(f"app.graph.nodes.filter((node) => node.{TEXT_BOX}).map((node) => node.id)"):
            self.page.evaluate(_SHOW, node)
            box = self.page.evaluate_handle(f"(id) => app.graph.getNodeById(id).{TEXT_BOX}.element.lastChild", node)
            self.page.wait_for_function("(box) => box.checkVisibility()", arg=box)
            yield box.as_element()

    def texts(self) -> list[str]:
        return [box.input_value() for box in self.text_boxes()]

    def node_boxes(self) -> dict[str, Box]:
        return dict(self.page.evaluate(_BOXES))

    @contextlib.contextmanager
    def nodes_2(self) -> Iterator[None]:
        """With the setting Nodes 2.0 on."""
        self._draw_as_elements(on=True)
        try:
            yield
        finally:
            self._draw_as_elements(on=False)

    def _draw_as_elements(self, *, on: bool) -> None:
        self.page.evaluate("([name, on]) => app.extensionManager.setting.set(name, on)", [_NODES_2, on])
        self.page.wait_for_function(
            "(on) => document.querySelectorAll('.lg-node').length === (on ? app.graph.nodes.length : 0)", arg=on
        )


@contextlib.contextmanager
def browse(address: str) -> Iterator[Frontend]:
    """Whatever it queues is shrunk on its way to the server."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        page = browser.new_page(base_url=address, viewport=_LAPTOP, reduced_motion="reduce")
        page.set_default_timeout(60_000)
        page.request.post("/api/settings", data=_SETTINGS)
        page.route("**/api/prompt", _shrink)
        page.goto("/")
        # The frontend opens a workflow of its own as it starts, which would replace ours.
        page.wait_for_function("Boolean(window.app?.extensionManager?.workflow?.activeWorkflow)")
        yield Frontend(page)
        browser.close()


def _shrink(route: Route) -> None:
    if body := route.request.post_data_json:
        examples.shrink(body["prompt"])
    route.continue_(post_data=body and json.dumps(body))
