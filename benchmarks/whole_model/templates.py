"""ComfyUI's official templates, with Thyme's two nodes after each loader and nothing removed, in its own executor.

Models have their real width and a few blocks, under the published file names. Text encoders, VAEs and the start image
are small stand-ins, and the graph runs as far as its last sampler.
"""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness import ROOT, models
from harness.measure import DEVICE, GPU, Forward, metered
from harness.template import Prompt, Queue, insert_after, prompt_of

from ..report import Figures
from .bench import Bench
from .workloads import FORMS, Workload

TEMPLATES = {"h3-t2v": "video_minimax_h3_t2v", "h3-i2v": "video_minimax_h3_i2v", "wan-i2v": "video_wan2_2_14B_i2v"}
_EXTRAS = ("resolution", "math", "logic", "primitive", "custom_sampler", "minimax_h3", "wan")
_STAND_INS = {"CLIPLoader": "clip_name", "VAELoader": "vae_name"}
_TINY = {"width": 64, "height": 64, "length": 5}
_SAME = 0.03


class Meter:
    """A node that times the forwards of the model that passes through it."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "meter"
    runs: list[list[Forward]] = []  # noqa: RUF012

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        return {"required": {"model": ("MODEL",), "turn": ("INT",)}}

    def meter(self, model: Any, turn: int) -> tuple[Any]:
        model, forwards = metered(model)
        self.runs.append(forwards)
        return (model,)


def compare(bench: Bench, name: str, workload: Workload) -> None:
    host, options = bench.host, bench.report.options
    if options.templates is None:
        bench.report.add("thyme", not_installed="--templates")
        return
    bench.checkpoints.release()
    for path in (
        *(host.path / "comfy_extras" / f"nodes_{each}.py" for each in _EXTRAS),
        ROOT / "harness" / "small_codecs.py",
    ):
        host.install(path)
    host.nodes.NODE_CLASS_MAPPINGS["Meter"] = Meter
    template = prompt_of(host, Path(options.templates, f"{TEMPLATES[name]}.json"))
    _give_it_files(bench, template, workload)
    queue, turns = Queue(), iter(range(100))

    def row(with_backend: bool) -> Figures:
        prompt, reports = _with_thyme(template, with_backend, next(turns))
        Meter.runs.clear()
        texts = [shown["text"][0] for shown in queue.run(prompt, reports).values()]
        figures = bench.cost("", [each for forwards in Meter.runs for each in forwards[1:]], workload.blocks)
        figures["right"] = len(texts) == len(reports) and all(f"{workload.blocks} fused" in text for text in texts)
        if with_backend and (without := bench.report.find(bench.report.case, "thyme")):
            ratios = {f"of_{key}_without": figures[key] / without[key] for key in ("ms", "peak_mib")}
            figures |= ratios | {"right": figures["right"] and (options.tiny or max(ratios.values()) <= 1 + _SAME)}
        return figures | {"details": texts}

    bench.report.prepare("warm-up", lambda: row(False))
    bench.add_row("thyme", lambda: row(False))
    if "ModelAttentionBackend" in host.nodes.NODE_CLASS_MAPPINGS:
        bench.add_row("thyme-backend-node", lambda: row(True))


def _give_it_files(bench: Bench, prompt: Prompt, workload: Workload) -> None:
    if workload.family == "wan":  # image-to-video has a mask and an image beside its noise
        workload = replace(workload, make=lambda *widths, layers: models.wan(*widths, layers=layers, in_dim=36))
    with DEVICE:
        weights = workload.weights()
        checkpoint = FORMS["int8" if workload.family == "h3" else "fp8"](weights)
        files = {
            "UNETLoader": ("diffusion_models", "unet_name", checkpoint),
            "LoraLoaderModelOnly": ("loras", "lora_name", models.lora(weights)),
        }
    for node in prompt.values():
        inputs = node["inputs"]
        if node["class_type"] in files:
            folder, field, state = files[node["class_type"]]
            bench.host.put(folder, inputs[field].removesuffix(".safetensors"), state)
        elif field := _STAND_INS.get(node["class_type"]):
            node.update(class_type="SmallCodec", inputs={"name": inputs[field]})
        elif node["class_type"] == "LoadImage":
            node.update(
                class_type="EmptyImage", inputs={"width": 640, "height": 640, "batch_size": 1, "color": 0x6080A0}
            )
        elif bench.report.options.tiny:
            inputs |= {key: value for key, value in _TINY.items() if key in inputs}
    del weights, checkpoint, files
    torch.cuda.empty_cache()


def _with_thyme(template: Prompt, with_backend: bool, turn: int) -> tuple[Prompt, list[str]]:
    prompt, reports = copy.deepcopy(template), []
    (decoder,) = (node for node in prompt.values() if node["class_type"] == "VAEDecode")
    for model in [key for key, node in prompt.items() if node["class_type"] == "UNETLoader"]:
        last = model
        if with_backend:
            last = insert_after(prompt, last, "ModelAttentionBackend", attention="comfy kitchen attention")
        if not GPU:
            last = insert_after(prompt, last, "ThymeBackendSelector", attention="reference", linear="reference")
        last = insert_after(prompt, last, "ThymeConvRotPatch", keep_exact="")
        last = insert_after(prompt, last, "ThymeSagePatch", precision="fast", memory="balanced")
        last = insert_after(prompt, last, "Meter", turn=turn)
        reports.append(f"{last}+report")
        inputs = {"model": [last, 0], "passthrough": decoder["inputs"]["samples"]}
        prompt[reports[-1]] = {"class_type": "ThymeReport", "inputs": inputs}
    return prompt, reports
