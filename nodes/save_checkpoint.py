from typing import Any

from comfy_api.latest import io, ui

from ..patches.weights import saved_files
from ..patches.weights.save_name import DEFAULT, FOLDER


class ThymeSaveCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ThymeSaveCheckpoint",
            display_name="Thyme Save INT8 Checkpoint",
            category="Thyme",
            description="Saves the model with its blocks' linears in ConvRot INT8, as a file that ComfyUI loads "
            "without Thyme. LoRAs and other patches are not saved: load them on the new file as before.",
            search_aliases=["save model", "convert model", "quantize model", "export int8", "convrot"],
            inputs=[
                io.Model.Input(
                    "model",
                    tooltip="Any transformer, from its loader or from Thyme INT8 Linears, whose keep_exact "
                    "then counts. Its LoRAs are not saved.",
                ),
                io.String.Input(
                    "filename_prefix",
                    default=f"{FOLDER}/{DEFAULT}",
                    tooltip="The file's name, in output/diffusion_models. The default is named after the source. "
                    "A number is added, so nothing is overwritten.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return saved_files.losses()

    @classmethod
    def execute(cls, model: Any, filename_prefix: str) -> io.NodeOutput:
        return io.NodeOutput(ui=ui.PreviewText(saved_files.save(model, filename_prefix)))
