"""ComfyUI's server and frontend, with small generated models under the published file names."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from harness import ROOT, models, server, wrapper

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CODEC_LOADERS = {"CLIPLoader": "clip_name", "VAELoader": "vae_name", "WanVideoVAELoader": "model_name"}
WRAPPER_TEXT_ENCODER = "WanVideoTextEncodeCached"
SMALL_INPUTS = {"width": 64, "height": 64, "length": 5, "num_frames": 5, "steps": 4}


def small_model(name, for_wrapper):
    if for_wrapper:
        state = models.wan(wrapper.SMALL_WIDTH, layers=wrapper.SMALL_BLOCKS)
        return models.lora(state) if "lora" in name else models.scaled_fp8(state)
    if "lora" in name:
        return models.lora(models.wan())
    if "minimax_h3" in name:
        return models.int8_convrot(models.h3())
    return (
        models.cast(models.wan_5b(), torch.float16) if "5B" in name else models.cast(models.wan(), torch.float8_e4m3fn)
    )


def shrink(route):
    body = route.request.post_data_json
    for node in body["prompt"].values():
        if field := CODEC_LOADERS.get(node["class_type"]):
            node.update(class_type="SmallCodec", inputs={"name": node["inputs"][field]})
        elif node["class_type"] == WRAPPER_TEXT_ENCODER:
            node.update(class_type="SmallWrapperText", inputs={})
        node["inputs"] |= {name: value for name, value in SMALL_INPUTS.items() if name in node["inputs"]}
        if node["class_type"] == "WanVideoSampler":
            node["inputs"]["steps"] = 2  # its smallest model has 30 blocks
    route.continue_(post_data=json.dumps(body))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    if shutil.which("chromium") is None:
        pytest.skip("needs Chromium, as `chromium` on PATH")
    base = tmp_path_factory.mktemp("comfyui")
    for workflow in (ROOT / "workflows").glob("*.json"):
        for_wrapper = "WanVideoWrapper" in workflow.name
        if for_wrapper and wrapper.checkout() is None:
            continue
        for node in json.loads(workflow.read_text("utf-8"))["nodes"]:
            for model in node["properties"].get("models", []):
                path = base / "models" / model["directory"] / model["name"]
                path.parent.mkdir(parents=True, exist_ok=True)
                if node["type"] in (*CODEC_LOADERS, WRAPPER_TEXT_ENCODER):
                    path.touch()
                else:
                    save_file(small_model(model["name"], for_wrapper), path)
    for folder in ("input", "custom_nodes"):
        (base / folder).mkdir()
    Image.radial_gradient("L").save(base / "input" / "example.png")
    shutil.copy(ROOT / "harness" / "small_codecs.py", base / "custom_nodes")
    if wrapper.checkout() is not None:
        shutil.copytree(wrapper.checkout(), base / "custom_nodes" / "wrapper", ignore=shutil.ignore_patterns(".*"))
    return base


@pytest.fixture(scope="module")
def page(base):
    from playwright.sync_api import sync_playwright

    with server.serve(base) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page(base_url=address, viewport={"width": 1920, "height": 1000})
        page.set_default_timeout(60_000)
        page.request.post("/api/settings", data={"Comfy.TutorialCompleted": True})
        page.route("**/api/prompt", lambda route: shrink(route) if route.request.post_data else route.continue_())
        page.goto("/")
        # The frontend opens a workflow of its own as it starts, which would replace ours.
        page.wait_for_function("Boolean(window.app?.extensionManager?.workflow?.activeWorkflow)")
        yield page
        browser.close()
