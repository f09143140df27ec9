"""What the release 0.1.0 (commit 7c9b52e) shipped and saved still works. Never regenerate the files beside this one.

The workflows are its own. Its Save made the checkpoint from a random Wan of one block, whose rows repeat so that it
compresses, and it sampled that with both patches on `reference`.
"""

import asyncio
import json
import lzma
from pathlib import Path

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from harness import ROOT, models, wrapper
from harness.compare import relative_error
from harness.measure import GPU
from harness.template import Queue, prompt_of

HERE = Path(__file__).parent
EXTRAS = ("audio", "custom_sampler", "hunyuan", "minimax_h3", "model_advanced", "video", "wan")
CODEC_LOADERS = {"CLIPLoader": "clip_name", "VAELoader": "vae_name", "WanVideoVAELoader": "model_name"}
SMALL_INPUTS = {"width": 64, "height": 64, "length": 5, "num_frames": 5, "steps": 4}


@pytest.fixture(scope="module")
def run(host):
    """A function that validates and runs a workflow, on a small model and clip, and gives what its outputs show."""
    import execution

    for name in EXTRAS:
        host.install(host.path / "comfy_extras" / f"nodes_{name}.py")
    host.install(ROOT / "harness" / "small_codecs.py")
    Image.radial_gradient("L").save(Path(host.nodes.folder_paths.get_input_directory(), "example.png"))

    def run(name, state, lora=None, **inputs):
        path = HERE / f"{name}.json"
        nodes = [node for node in json.loads(path.read_text("utf-8"))["nodes"] if node["type"] != "MarkdownNote"]
        for file in (file for node in nodes for file in node["properties"].get("models", ())):
            if content := {"diffusion_models": state, "loras": lora}.get(file["directory"]):
                host.put(file["directory"], Path(file["name"]).stem, content)
        host.nodes.folder_paths.filename_list_cache.clear()  # it goes by times, which are coarse
        prompt = prompt_of(host, path)
        assert len(prompt) == len(nodes)
        for node in prompt.values():
            shrink(node, SMALL_INPUTS | inputs)
        valid, _, outputs, errors = asyncio.run(execution.validate_prompt("prompt", prompt, None))
        assert (valid, errors) == (True, {})
        return list(Queue().run(prompt, outputs).values())

    return run


def shrink(node, inputs):
    if field := CODEC_LOADERS.get(node["class_type"]):
        node.update(class_type="SmallCodec", inputs={"name": node["inputs"][field]})
    elif node["class_type"] == "WanVideoTextEncodeCached":
        node.update(class_type="SmallWrapperText", inputs={})
    node["inputs"] |= {name: value for name, value in inputs.items() if name in node["inputs"]}


def texts(shown):
    return [text for output in shown for text in output.get("text", ())]


def has_int8_weights(count, report):
    """Only a GPU has a kernel that makes their inputs INT8 too."""
    return f" {count} {'INT8' if GPU else 'with INT8 weights'}" in report


def streams(host, shown):
    (video,) = (file for output in shown for file in output.get("images", ()))
    with av.open(Path(host.nodes.folder_paths.get_output_directory(), video["subfolder"], video["filename"])) as file:
        return [stream.type for stream in file.streams]


def test_wan_14b_with_loras(host, run):
    state = models.wan()
    shown = run("Wan 2.2 14B text to video with LoRAs", models.scaled_fp8(state), models.lora(state))
    assert streams(host, shown) == ["video"]
    assert [has_int8_weights(20, text) and "20 as a 16-bit" in text for text in texts(shown)] == [True, True]


def test_wan_5b(host, run):
    shown = run("Wan 2.2 5B image to video", models.cast(models.wan_5b(), torch.float16))
    assert streams(host, shown) == ["video"]
    assert has_int8_weights(20, texts(shown)[0])


def test_h3(host, run):
    shown = run("MiniMax H3 text to video with audio", models.int8_convrot(models.h3()))
    assert streams(host, shown) == ["video", "audio"]
    assert has_int8_weights(8, texts(shown)[0])


@pytest.mark.skipif(wrapper.checkout() is None, reason=f"needs {wrapper.VARIABLE}")
def test_the_wrapper(host, run):
    wrapper.WrapperNodes(host)
    state = models.wan(wrapper.SMALL_WIDTH, layers=wrapper.SMALL_BLOCKS)
    shown = run("Wan 2.1 14B in WanVideoWrapper", models.scaled_fp8(state), models.lora(state), steps=2)
    assert streams(host, shown) == ["video"]
    assert has_int8_weights(300, texts(shown)[0])


def test_converting_saves_under_the_name_that_it_had(host, run):
    run("Convert and save an INT8 checkpoint", models.cast(models.wan_5b(), torch.float16))
    folder = Path(host.nodes.folder_paths.get_output_directory(), "diffusion_models")
    saved = load_file(folder / "wan2.2_ti2v_5B_int8_convrot_00001_.safetensors")
    assert sum(tensor.dtype == torch.int8 for tensor in saved.values()) == 20


def test_its_checkpoint_opens_whole_and_samples_as_it_did(host, tmp_path):
    import comfy.sd

    path = tmp_path / "wan_int8.safetensors"
    path.write_bytes(lzma.decompress((HERE / f"{path.name}.xz").read_bytes()))
    with torch.inference_mode():
        model = comfy.sd.load_diffusion_model(str(path))
    loaded = model.model.diffusion_model.state_dict()
    for key, stored in load_file(path).items():
        assert key.endswith("comfy_quant") or torch.equal(loaded[key].cpu(), stored.to(loaded[key].dtype)), key

    selected = host.node("ThymeBackendSelector", model, attention="reference", linear="reference")
    patched = host.node("ThymeSagePatch", host.node("ThymeConvRotPatch", selected))
    then = load_file(HERE / "wan_int8_sample.safetensors")["sample"]
    assert relative_error(host.sample(patched, (64, 64, 5)), then) < 0.015
