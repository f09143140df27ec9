import itertools
import json
import re
from urllib.parse import quote

import av
import pytest

from harness import ROOT, wrapper
from harness.server import PACK_FOLDER

SAVING = "Convert and save an INT8 checkpoint"
# The kinds of stream in the saved video, and lines that each report must have.
SAMPLING = {
    "Wan 2.2 14B text to video with LoRAs": (["video"], ["20 with INT8 weights", "20 as a 16-bit side branch"]),
    "Wan 2.2 5B image to video": (["video"], ["20 with INT8 weights"]),
    "MiniMax H3 text to video with audio": (["video", "audio"], ["8 with INT8 weights"]),
    "MiniMax H3 with sparse attention": (["video", "audio"], ["Sparse attention: keep 0.2"]),
    "Wan 2.2 14B with sparse attention": (["video"], ["Sparse attention: keep 0.2"]),
}
COMPARING = "Compare Thyme with the stock model"
EXAMPLES = [SAVING, COMPARING, *SAMPLING]
IN_WRAPPER = "Wan 2.1 14B in WanVideoWrapper"
needs_wrapper = pytest.mark.skipif(wrapper.checkout() is None, reason=f"needs {wrapper.VARIABLE}")

SEEDS = itertools.count(100)
TEXT_BOX = 'widgets?.find((widget) => widget.name === "thyme_text")'
RUN = """() => new Promise((resolve, reject) => {
    app.api.addEventListener("execution_success", () => resolve(), { once: true });
    app.api.addEventListener("execution_error", ({ detail }) => reject(Error(JSON.stringify(detail))), { once: true });
    app.queuePrompt(0).then(() => {
        if (Object.keys(app.lastNodeErrors ?? {}).length) reject(Error(JSON.stringify(app.lastNodeErrors)));
    });
    setTimeout(() => reject(Error("The workflow did not finish")), 120000);
})"""


def read(name):
    return json.loads((ROOT / "workflows" / f"{name}.json").read_text("utf-8"))


def open_template(page, name):
    workflow = page.request.get(quote(f"/api/workflow_templates/{PACK_FOLDER}/{name}.json")).json()
    page.evaluate(
        "async ([workflow, name]) => { await app.loadGraphData(workflow, true, true, name) }", [workflow, name]
    )
    return workflow


def shown_texts(page):
    """What the page shows in each of Thyme's nodes, once it is scrolled into view."""
    texts = []
    for node in page.evaluate(f"app.graph.nodes.filter((node) => node.{TEXT_BOX}).map((node) => node.id)"):
        page.evaluate("(id) => app.canvas.centerOnNode(app.graph.getNodeById(id))", node)
        box = page.evaluate_handle(f"(id) => app.graph.getNodeById(id).{TEXT_BOX}.element.lastChild", node).as_element()
        page.wait_for_function("(box) => box.checkVisibility()", arg=box)
        texts.append(box.input_value())
    return texts


def saved_streams(page, base):
    """Runs the open workflow, and gives the kinds of stream in the one video that it saves."""
    before = set(base.glob("output/video/*"))
    page.evaluate(RUN)
    (video,) = set(base.glob("output/video/*")) - before
    with av.open(video) as container:
        return [stream.type for stream in container.streams]


def overlap(first, second):
    title = 30  # drawn above a node's position
    return all(
        a["pos"][axis] - title * axis < b["pos"][axis] + b["size"][axis]
        for axis in (0, 1)
        for a, b in ((first, second), (second, first))
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_loader_links_to_its_file_and_the_note_lists_them(name):
    nodes = read(name)["nodes"]
    (note,) = (node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    loaders = [node for node in nodes if "Loader" in node["type"]]
    assert loaders
    for loader in loaders:
        (model,) = loader["properties"]["models"]
        assert model["name"] == loader["widgets_values"][0]
        assert model["url"].endswith(f"/{model['directory']}/{model['name']}")
        assert model["url"] in note


def test_the_examples_are_among_the_templates_and_the_help_is_served(page):
    assert set(EXAMPLES) <= set(page.request.get("/api/workflow_templates").json()[PACK_FOLDER])
    assert page.request.get(quote(f"/extensions/{PACK_FOLDER}/docs/ThymeReport.md")).text().startswith("# Thyme Report")


@pytest.mark.parametrize("name", [*EXAMPLES, pytest.param(IN_WRAPPER, marks=needs_wrapper)])
def test_an_example_opens_whole_and_tidy(page, name):
    workflow = open_template(page, name)
    opened = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    known = page.evaluate("Object.keys(LiteGraph.registered_node_types)")
    assert {node["type"] for node in workflow["nodes"]} <= set(known)
    assert sorted(link[:5] for link in opened["links"]) == sorted(link[:5] for link in workflow["links"])
    assert not [(a["id"], b["id"]) for a, b in itertools.combinations(opened["nodes"], 2) if overlap(a, b)]
    assert page.get_by_role("dialog").count() == 0


@pytest.mark.parametrize("name", SAMPLING)
def test_an_example_makes_a_video_and_shows_its_report(page, base, name):
    streams, lines = SAMPLING[name]
    workflow = open_template(page, name)
    assert saved_streams(page, base) == streams
    reports = shown_texts(page)
    assert len(reports) == sum(node["type"] == "ThymeReport" for node in workflow["nodes"])
    assert all(line in report for report in reports for line in ["2 fused", *lines])
    assert not any("error 0.000" in report for report in reports)
    assert "2 fused" not in page.evaluate("async () => JSON.stringify(await app.graphToPrompt())")


@needs_wrapper
def test_the_wrappers_example_makes_a_video_with_fused_blocks(page, base):
    open_template(page, IN_WRAPPER)
    assert saved_streams(page, base) == ["video"]
    assert "Guard\n  " in shown_texts(page)[0]
    assert "WanVideoWrapper's own" not in (base / "server.log").read_text("utf-8", "replace")


def test_the_saved_model_is_offered_by_the_loader_and_its_name_stays_text(page):
    open_template(page, SAVING)
    page.evaluate("""app.graph.findNodesByType("ThymeSaveCheckpoint")[0].widgets[0].value += "&lt;'" """)
    page.evaluate(RUN)
    file = "wan2.2_ti2v_5B_int8_convrot&lt;'_00001_.safetensors"
    (text,) = shown_texts(page)
    assert f"Saved diffusion_models/{file}" in text
    loader = page.request.get("/api/object_info/UNETLoader").json()["UNETLoader"]
    assert file in loader["input"]["required"]["unet_name"][0]


def test_a_report_without_passthrough_is_made_anew_for_each_run(page):
    open_template(page, "Wan 2.2 5B image to video")
    page.evaluate("""app.graph.findNodesByType("ThymeReport")[0].disconnectInput(1)""")
    for _ in range(2):
        page.evaluate(RUN)
    report = page.evaluate("""String(app.graph.findNodesByType("ThymeReport")[0].id)""")
    (latest,) = page.request.get("/api/history?max_items=1").json().values()
    cached = dict(latest["status"]["messages"])["execution_cached"]["nodes"]
    assert cached
    assert report not in cached
    assert "2 fused" in shown_texts(page)[0]
    assert shown_texts(page)[0].startswith("Old result, from an earlier run.")


@pytest.fixture
def small_wan(page):
    """The 5B example on `reference`, so that a CPU runs what a card would, with a seed that no other test has."""
    open_template(page, "Wan 2.2 5B image to video")
    page.evaluate(
        """() => {
        const [[loader], [next]] = ["UNETLoader", "ModelSamplingSD3"].map((type) => app.graph.findNodesByType(type));
        const selector = LiteGraph.createNode("ThymeBackendSelector");
        app.graph.add(selector);
        selector.widgets[0].value = selector.widgets[1].value = "reference";
        loader.connect(0, selector, 0);
        selector.connect(0, next, 0);
    }"""
    )
    set_input(page, "KSampler", "seed", next(SEEDS))


def set_input(page, kind, name, value):
    script = """([kind, name, value]) => {
        app.graph.findNodesByType(kind)[0].widgets.find((widget) => widget.name === name).value = value;
    }"""
    page.evaluate(script, [kind, name, value])


def test_the_report_answers_first_with_its_time_and_plain_names(page, small_wan):
    page.evaluate(RUN)
    (text,) = shown_texts(page)
    assert re.match(
        r"No speed-up: this is a CPU\. [\d.]+ s a step\.\n\nLast run\n  4 steps in [\d.]+ s, ending at ", text
    )
    assert "Wan (wan2.2_ti2v_5B_fp16.safetensors)" in text
    assert "Block attention\n  2 INT8, fast" in text
    assert "Fallbacks\n  none" in text
    assert page.locator(".thyme-error-plot rect").count() == 4  # each block's attention, and its linears
    assert not re.search(r"WAN22|thyme-mma|error 0\.000", text)


def test_it_counts_what_ran_after_the_guards_moves_as_the_console_does(page, base, small_wan):
    set_input(page, "ThymeSagePatch", "error_budget", 0.001)
    page.evaluate(RUN)
    (text,) = shown_texts(page)
    assert "Block attention\n  2 exact, by the guard" in text
    log, fallbacks = (base / "server.log").read_text("utf-8", "replace"), text.split("Fallbacks\n")[1].split("\n\n")[0]
    assert all(f"Thyme: {line.strip()}" in log for line in fallbacks.splitlines())
    assert "linear runs on reference" not in log


def test_copy_puts_the_text_on_the_clipboard(page, small_wan):
    page.context.grant_permissions(["clipboard-read"])
    page.evaluate(RUN)
    (text,) = shown_texts(page)
    page.get_by_role("button", name="Copy", exact=True).click()
    assert page.evaluate("navigator.clipboard.readText()") == text


def test_after_a_sampler_that_took_no_step_the_text_is_marked_old(page, small_wan):
    page.evaluate(RUN)
    set_input(page, "KSampler", "denoise", 0)
    page.evaluate(RUN)
    assert shown_texts(page)[0].startswith("Old result")


@pytest.mark.parametrize("ending", ["execution_error", "execution_interrupted"])
def test_after_a_failed_or_cancelled_run_the_text_is_marked_old_until_the_next(page, small_wan, ending):
    page.evaluate(RUN)
    if ending == "execution_error":
        set_input(page, "ThymeConvRotPatch", "keep_exact", "no_such_layer")
    else:
        set_input(page, "KSampler", "seed", next(SEEDS))
        page.evaluate("""app.api.addEventListener("progress", () => app.api.interrupt(), { once: true })""")
    page.evaluate(
        """(ending) => new Promise((done) => {
            app.api.addEventListener(ending, () => done(), { once: true });
            app.queuePrompt(0);
        })""",
        ending,
    )
    page.keyboard.press("Escape")
    assert shown_texts(page)[0].startswith("Old result: the last run failed or was cancelled")
    set_input(page, "ThymeConvRotPatch", "keep_exact", "")
    set_input(page, "KSampler", "seed", next(SEEDS))
    page.evaluate(RUN)
    assert shown_texts(page)[0].startswith("No speed-up")


def test_a_report_inside_a_subgraph_survives_a_tab_switch(page, small_wan):
    page.evaluate("""() => { app.graph.convertToSubgraph(new Set(app.graph.findNodesByType("ThymeReport"))) }""")
    page.evaluate("() => { app.extensionManager.workflow.activeWorkflow.changeTracker.checkState() }")
    page.evaluate(RUN)
    report = """[...app.rootGraph.subgraphs.values()][0].findNodesByType("ThymeReport")[0]"""
    inner = f"{report}.{TEXT_BOX}.element.lastChild.value"
    before, tab = page.evaluate(inner), page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")
    open_template(page, SAVING)
    page.locator(".workflow-tab").get_by_text(tab, exact=True).last.click()
    page.wait_for_function("app.rootGraph.subgraphs.size === 1")
    page.wait_for_function(f"{inner} !== ''")
    assert page.evaluate(inner) == before
    assert before.startswith("No speed-up")


def test_sparse_attentions_plot_shows_the_share_kept(page, small_wan):
    page.evaluate(
        """() => {
        const types = ["ThymeSagePatch", "KSampler", "ThymeReport"];
        const [[sage], [sampler], [report]] = types.map((type) => app.graph.findNodesByType(type));
        const sparse = LiteGraph.createNode("ThymeSparsePatch");
        app.graph.add(sparse);
        sage.connect(0, sparse, 0);
        for (const node of [sampler, report]) sparse.connect(0, node, 0);
    }"""
    )
    page.evaluate(RUN)
    assert "2 INT8, sparse" in shown_texts(page)[0]
    assert page.locator(".thyme-error-plot circle").count() == 2


def test_compare_shows_its_figures_and_both_previews(page):
    open_template(page, COMPARING)
    page.evaluate(RUN)
    (text,) = shown_texts(page)
    assert re.match(r"[\d.]+ times the baseline's speed on CPU: [\d.]+ s a step against", text)
    assert all(part in text for part in ("peak VRAM", "(relative L2)", "linear kernels: ", "kernels: none of Thyme's"))
    page.wait_for_function("document.querySelector('.thyme-preview')?.naturalWidth > 2 * 384")
    assert page.get_by_role("button", name="Copy", exact=True).is_enabled()
