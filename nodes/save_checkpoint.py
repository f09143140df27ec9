from typing import Any

from comfy_api.latest import io, ui

from ..patches.weights.checkpoint import save_int8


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
                    tooltip="A Wan or MiniMax H3 model, from its loader or from Thyme INT8 Linears, whose keep_exact "
                    "then counts. Its LoRAs are not saved.",
                ),
                io.String.Input(
                    "filename_prefix",
                    default="diffusion_models/int8_convrot",
                    tooltip="Where to save, inside the output folder. A number is added, so nothing is overwritten. "
                    "Load Diffusion Model lists what is saved under diffusion_models/.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, filename_prefix: str) -> io.NodeOutput:
        return io.NodeOutput(ui=ui.PreviewText(save_int8(model, filename_prefix)))
