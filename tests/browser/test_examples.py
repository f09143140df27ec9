"""The examples, the nodes' text boxes and their help, on the screen. One file, so that one server serves them all."""

import datetime
import itertools
import re

import av
import pytest

from harness import ROOT, examples, wrapper
from harness.frontend import TEXT_BOX
from harness.server import PACK_FOLDER

H3, WAN = "MiniMax H3 image to video", "Wan 2.2 14B image to video"
SAVING, COMPARING = "Convert and save an INT8 checkpoint", "Compare Thyme with the stock model"
SPARSE, LORA = "Sparse attention: keep 0.2", "as a 16-bit side branch"
OUR_VAE = r"VAE encode\n  \S+ s, by Thyme.*VAE decode\n  \S+ s, by Thyme"
# The kinds of stream in the saved file, what each report must say, and what the last one says of the VAE.
SAMPLING = {
    H3: (["video", "audio"], ["2 fused", "8 with INT8 weights", SPARSE], OUR_VAE),
    WAN: (["video"], ["2 fused", "20 with INT8 weights", f"20 {LORA}", SPARSE], OUR_VAE),
    "LTX-2.3 image to video": (["video", "audio"], ["2 fused", "64 with INT8", f"56 {LORA}"], "passes through"),
    "Qwen-Image edit": (["video"], ["2 fused", "24 with INT8", f"24 {LORA}"], OUR_VAE),  # to av, a still is a video
    examples.IN_WRAPPER: (["video"], ["30 fused", "300 with INT8 weights"], ""),
}
NODES = sorted(path.stem for path in (ROOT / "web" / "docs").glob("*.md"))
SEEDS = itertools.count(100)
needs_wrapper = pytest.mark.skipif(wrapper.checkout() is None, reason=f"needs {wrapper.VARIABLE}")

TEXT_SHOWN = """(box) => {
    const pen = document.createElement("canvas").getContext("2d");
    const { fontSize, fontFamily, lineHeight } = getComputedStyle(box);
    pen.font = `${fontSize} ${fontFamily}`;
    const [columns, lines] = [box.clientWidth / pen.measureText("0").width, box.clientHeight / parseFloat(lineHeight)];
    return [parseFloat(fontSize), columns, lines, box.scrollHeight - box.clientHeight];
}"""


def overlap(first, second):
    return all(a[axis] < b[axis + 2] for axis in (0, 1) for a, b in ((first, second), (second, first)))


def within(inner, outer):
    return all(outer[axis] <= inner[axis] and inner[axis + 2] <= outer[axis + 2] for axis in (0, 1))


def assert_tidy(ui):
    """As it is drawn now. Only the note stands outside the groups."""
    nodes = ui.node_boxes()
    groups = ui.page.evaluate("app.graph.groups.map(({ pos: [x, y], size: [w, h] }) => [x, y, x + w, y + h])")
    assert [(a, b) for a, b in itertools.combinations(nodes, 2) if overlap(nodes[a], nodes[b])] == []
    assert not any(itertools.starmap(overlap, itertools.combinations(groups, 2)))
    outside = [name for name, box in nodes.items() if not any(within(box, group) for group in groups)]
    assert outside == ["About this workflow #1"]


def assert_readable(ui):
    for box in ui.text_boxes():
        font_size, columns, lines, hidden = box.evaluate(TEXT_SHOWN)
        assert font_size >= 12
        assert columns >= 72
        assert lines >= 20 or not hidden


def assert_tidy_and_readable_with_nodes_2_off_and_on(ui):
    assert_readable(ui)
    assert_tidy(ui)
    with ui.nodes_2():
        assert_readable(ui)
        assert_tidy(ui)


def links_of(workflow):
    """With each input by its name, as frontends differ in their order."""
    inputs = {node["id"]: node["inputs"] for node in workflow["nodes"]}
    return {(source, output, node, inputs[node][at]["name"]) for _, source, output, node, at, _ in workflow["links"]}


def open_whole(ui, name):
    ui.open(name)
    workflow, opened = examples.read(name), ui.page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    known = ui.page.evaluate("Object.keys(LiteGraph.registered_node_types)")
    assert {node["type"] for node in workflow["nodes"]} <= set(known)
    assert links_of(opened) == links_of(workflow)
    assert ui.page.get_by_role("dialog").count() == 0


def test_every_example_is_run_by_a_test():
    assert sorted([SAVING, COMPARING, *SAMPLING]) == examples.NAMES


def test_the_template_browser_shows_each_example_with_its_thumbnail_and_opens_it(ui):
    page = ui.page
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text(PACK_FOLDER, exact=True).first.click()
    for name in examples.NAMES:
        card = dialog.get_by_test_id(f"template-workflow-{name}")
        card.scroll_into_view_if_needed()
        page.wait_for_function("(card) => card.querySelector('img')?.naturalWidth === 400", arg=card.element_handle())
    dialog.get_by_test_id(f"template-workflow-{SAVING}").click()
    page.wait_for_function("app.graph.findNodesByType('ThymeSaveCheckpoint').length === 1")
    dialog.wait_for(state="hidden")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_wrapper] * (name == examples.IN_WRAPPER)) for name in SAMPLING]
)
def test_an_example_saves_its_result_and_shows_its_report(ui, base, name):
    streams, lines, vae = SAMPLING[name]
    before = set(base.glob("output/**/*.*"))
    open_whole(ui, name)
    ui.run()
    (saved,) = set(base.glob("output/**/*.*")) - before
    with av.open(saved) as container:
        assert [stream.type for stream in container.streams] == streams
    reports = ui.texts()
    assert len(reports) == 1 + (name == WAN)
    assert [line for report in reports for line in lines if line not in report] == []
    assert re.search(vae, reports[-1], re.DOTALL)
    assert "WanVideoWrapper's own" not in reports[-1]
    assert "with INT8 weights" not in ui.page.evaluate("async () => JSON.stringify(await app.graphToPrompt())")
    assert_tidy_and_readable_with_nodes_2_off_and_on(ui)


@pytest.mark.parametrize("name", [H3, WAN])
def test_bypassing_the_sparse_group_takes_out_sparse_attention_and_nothing_else(ui, name):
    ui.open(name)
    queued = "async () => (await app.graphToPrompt()).output"
    expected = ui.page.evaluate(queued)
    sparse = [key for key, node in expected.items() if node["class_type"] == "ThymeSparsePatch"]
    sources = {key: expected.pop(key)["inputs"]["model"] for key in sparse}
    for inputs in (node["inputs"] for node in expected.values() if "model" in node["inputs"]):
        inputs["model"] = sources.get(inputs["model"][0], inputs["model"])
    title = ui.page.evaluate(
        """() => {
        const { pos } = app.graph.groups.find(({ title }) => title.startsWith("Sparse"));
        app.canvas.centerOnNode({ pos, size: [0, 0] });
        const [x, y] = app.canvas.convertOffsetToCanvas([pos[0] + 30, pos[1] + 15]);
        return { x, y };
    }"""
    )
    # A text box may cover the title until the canvas is next drawn, and a locator waits for that.
    ui.page.locator("#graph-canvas").click(position=title, button="right")
    ui.page.get_by_role("menuitem", name="Bypass Group Nodes").click()
    assert sparse
    assert ui.page.evaluate(queued) == expected


def test_compare_shows_its_figures_and_both_previews(ui):
    open_whole(ui, COMPARING)
    ui.run()
    (text,) = ui.texts()
    assert re.match(r"[\d.]+ times the baseline's speed on CPU: [\d.]+ s a step against", text)
    assert all(part in text for part in ("peak VRAM", "(relative L2)", "linear kernels: ", "kernels: none of Thyme's"))
    ui.page.wait_for_function("document.querySelector('.thyme-preview')?.naturalWidth > 2 * 384")
    assert ui.page.get_by_role("button", name="Copy", exact=True).is_enabled()
    assert_tidy_and_readable_with_nodes_2_off_and_on(ui)


def test_the_saved_model_is_named_after_its_source_and_offered_by_the_loader(ui):
    open_whole(ui, SAVING)
    ui.run()
    file = "wan2.2_ti2v_5B_fp16_int8_convrot_00001_.safetensors"
    assert f"Saved diffusion_models/{file}" in ui.texts()[0]
    loader = ui.page.request.get("/api/object_info/UNETLoader").json()["UNETLoader"]
    assert file in loader["input"]["required"]["unet_name"][0]
    assert_tidy_and_readable_with_nodes_2_off_and_on(ui)


def test_the_frontend_expands_saves_prefix_and_the_name_stays_text(ui, base):
    ui.open(SAVING)
    ui.set_input("ThymeSaveCheckpoint", "filename_prefix", "%date:yyyy-MM-dd%/%UNETLoader.weight_dtype%&lt;'")
    first_day = datetime.date.today()
    ui.run()
    # The server would expand a date too, so look at what it was sent.
    (sent,) = (node for node in ui.last_run()["prompt"][2].values() if node["class_type"] == "ThymeSaveCheckpoint")
    prefix = sent["inputs"]["filename_prefix"]
    assert prefix in {f"{day}/default&lt;'" for day in (first_day, datetime.date.today())}
    assert (base / "output" / "diffusion_models" / f"{prefix}_00001_.safetensors").is_file()
    assert f"{prefix}_00001_" in ui.texts()[0]


def test_each_nodes_help_names_its_inputs_and_fits_the_panel(ui):
    page, known = ui.page, ui.page.request.get("/api/object_info").json()
    assert sorted(kind for kind, node in known.items() if node["category"] == "Thyme") == NODES
    ui.open(SAVING)
    for kind in NODES:
        page.evaluate(
            """(kind) => {
            app.graph.clear();
            const node = app.graph.add(LiteGraph.createNode(kind));
            app.canvas.ds.offset = [200, 250];
            app.canvas.selectItems([node]);
        }""",
            kind,
        )
        page.get_by_role("button", name="Node Info").click()
        help_page = page.get_by_test_id("properties-panel").locator(".node-help-content")
        help_page.get_by_role("heading", name=known[kind]["display_name"], exact=True).wait_for()
        assert help_page.evaluate("(text) => text.scrollWidth - text.clientWidth") == 0, kind
        assert help_page.locator("table").count() == 0, kind  # its cells would get a word a line
        inputs = {name for part in ("required", "optional") for name in known[kind]["input"].get(part, ())}
        assert inputs <= set(help_page.locator("strong").all_inner_texts())
    page.get_by_test_id("properties-panel").get_by_role("button", name="Toggle properties panel").click()


@pytest.fixture
def small_wan(ui):
    """A sampler and a new report on `reference`, so that a CPU runs what a card would, with a seed of its own."""
    ui.page.evaluate(
        """async (seed) => {
        await app.loadGraphData({ nodes: [], links: [], version: 0.4 }, true, true, `Small Wan ${seed}`);
        const add = (type, inputs) => {
            const node = app.graph.add(LiteGraph.createNode(type));
            node.pos = [700 * app.graph.nodes.length, 0];
            for (const [name, value] of Object.entries(inputs)) {
                if (value.connect) value.connect(0, node, node.findInputSlot(name));
                else node.widgets.find((widget) => widget.name === name).value = value;
            }
            return node;
        };
        let model = add("UNETLoader", { unet_name: "wan2.2_ti2v_5B_fp16.safetensors" });
        model = add("ThymeBackendSelector", { model, attention: "reference", linear: "reference" });
        for (const type of ["ThymeConvRotPatch", "ThymeSagePatch"]) model = add(type, { model });
        const clip = add("CLIPLoader", { clip_name: "umt5_xxl_fp8_e4m3fn_scaled.safetensors" });
        const positive = add("CLIPTextEncode", { clip, text: "thyme in the wind" });
        const vae = add("VAELoader", { vae_name: "wan2.2_vae.safetensors" });
        const sampling = { seed, control_after_generate: "fixed", cfg: 1, positive, negative: positive };
        const latent_image = add("Wan22ImageToVideoLatent", { vae });
        add("ThymeReport", { model, passthrough: add("KSampler", { model, latent_image, ...sampling }) });
    }""",
        next(SEEDS),
    )


@pytest.mark.exhaustive
def test_a_report_without_passthrough_is_made_anew_for_each_run(ui, small_wan):
    ui.run()
    ui.page.evaluate("""app.graph.findNodesByType("ThymeReport")[0].disconnectInput(1)""")
    for _ in range(2):
        ui.run()
    report = ui.page.evaluate("""String(app.graph.findNodesByType("ThymeReport")[0].id)""")
    cached = dict(ui.last_run()["status"]["messages"])["execution_cached"]["nodes"]
    assert cached
    assert report not in cached
    (text,) = ui.texts()
    assert "2 fused" in text
    assert text.startswith("Old result, from an earlier run.")


def test_the_report_answers_first_with_its_time_and_plain_names(ui, small_wan):
    ui.run()
    (text,) = ui.texts()
    assert re.match(
        r"No speed-up: this is a CPU\. [\d.]+ s a step\.\n\nLast run\n  4 steps in [\d.]+ s, ending at ", text
    )
    assert "Wan (wan2.2_ti2v_5B_fp16.safetensors)" in text
    assert "Block attention\n  2 INT8, fast" in text
    assert "Fallbacks\n  none" in text
    assert ui.page.locator(".thyme-error-plot rect").count() == 4  # each block's attention, and its linears
    assert not re.search(r"WAN22|thyme-mma|error 0\.000", text)


def test_it_counts_what_ran_after_the_guards_moves_as_the_console_does(ui, base, small_wan):
    ui.set_input("ThymeSagePatch", "error_budget", 0.001)
    ui.run()
    (text,) = ui.texts()
    assert "Block attention\n  2 exact, by the guard" in text
    log, fallbacks = (base / "server.log").read_text("utf-8", "replace"), text.split("Fallbacks\n")[1].split("\n\n")[0]
    assert all(f"Thyme: {line.strip()}" in log for line in fallbacks.splitlines())
    assert "linear runs on reference" not in log


def test_copy_puts_the_text_on_the_clipboard(ui, small_wan):
    ui.page.context.grant_permissions(["clipboard-read"])
    ui.run()
    (text,) = ui.texts()
    ui.page.get_by_role("button", name="Copy", exact=True).click()
    assert ui.page.evaluate("navigator.clipboard.readText()") == text


@pytest.mark.exhaustive
def test_after_a_sampler_that_took_no_step_the_text_is_marked_old(ui, small_wan):
    ui.run()
    ui.set_input("KSampler", "denoise", 0)
    ui.run()
    assert ui.texts()[0].startswith("Old result")


def fail_a_run(ui):
    ui.set_input("ThymeConvRotPatch", "keep_exact", "no_such_layer")
    ui.run("execution_error")
    ui.page.keyboard.press("Escape")
    ui.set_input("ThymeConvRotPatch", "keep_exact", "")


def cancel_a_run(ui):
    """It has so many steps that it cannot end before Cancel arrives. They come by a link, which is not shrunk."""
    steps = ui.page.evaluate_handle(
        """() => {
        const [sampler] = app.graph.findNodesByType("KSampler");
        const steps = app.graph.add(LiteGraph.createNode("PrimitiveInt"));
        steps.widgets[0].value = 10000;
        steps.connect(0, sampler, sampler.findInputSlot("steps"));
        app.api.addEventListener("progress", () => app.api.interrupt(), { once: true });
        return steps;
    }"""
    )
    ui.run("execution_interrupted")
    steps.evaluate("(node) => { app.graph.remove(node) }")


@pytest.mark.exhaustive
@pytest.mark.parametrize("spoil_a_run", [fail_a_run, cancel_a_run])
def test_after_a_failed_or_cancelled_run_the_text_is_marked_old_until_the_next(ui, small_wan, spoil_a_run):
    ui.run()
    spoil_a_run(ui)
    assert ui.texts()[0].startswith("Old result: the last run failed or was cancelled")
    ui.set_input("KSampler", "seed", next(SEEDS))
    ui.run()
    assert ui.texts()[0].startswith("No speed-up")


@pytest.mark.exhaustive
def test_a_report_inside_a_subgraph_survives_a_tab_switch(ui, small_wan):
    ui.page.evaluate("""() => { app.graph.convertToSubgraph(new Set(app.graph.findNodesByType("ThymeReport"))) }""")
    ui.page.evaluate("() => { app.extensionManager.workflow.activeWorkflow.changeTracker.checkState() }")
    ui.run()
    report = """[...app.rootGraph.subgraphs.values()][0].findNodesByType("ThymeReport")[0]"""
    inner = f"{report}.{TEXT_BOX}.element.lastChild.value"
    before, tab = ui.page.evaluate(inner), ui.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")
    ui.open(SAVING)
    ui.page.locator(".workflow-tab").get_by_text(tab, exact=True).last.click()
    ui.page.wait_for_function("app.rootGraph.subgraphs.size === 1")
    ui.page.wait_for_function(f"{inner} !== ''")
    assert ui.page.evaluate(inner) == before
    assert before.startswith("No speed-up")


def test_sparse_attentions_plot_shows_the_share_kept_and_leaves_room_for_the_text(ui, small_wan):
    ui.page.evaluate(
        """() => {
        const types = ["ThymeSagePatch", "KSampler", "ThymeReport"];
        const [[sage], [sampler], [report]] = types.map((type) => app.graph.findNodesByType(type));
        const sparse = LiteGraph.createNode("ThymeSparsePatch");
        app.graph.add(sparse);
        sage.connect(0, sparse, 0);
        for (const node of [sampler, report]) sparse.connect(0, node, 0);
    }"""
    )
    ui.run()
    assert "2 INT8, sparse" in ui.texts()[0]
    assert ui.page.locator(".thyme-error-plot circle").count() == 2
    assert ui.page.locator(".thyme-error-plot").count() == 3
    assert_readable(ui)
    with ui.nodes_2():
        assert_readable(ui)
