from typing import Any

from comfy_api.latest import io

from ..patches import apply as patches
from .sockets import error_budget_input, model_input, model_output


class ThymeConvRotPatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ThymeConvRotPatch",
            display_name="Thyme INT8 Linears",
            category="Thyme",
            description="Runs the blocks' linear layers in rotated INT8. A 16-bit or FP8 model is converted once.",
            search_aliases=["convrot", "int8", "w8a8", "quantize model", "chunk feed forward", "speed up", "low vram"],
            inputs=[
                model_input("Any model, WanVideoWrapper's too. LoRAs may come before or after this node."),
                io.String.Input(
                    "keep_exact",
                    default="",
                    multiline=True,
                    placeholder="layers to leave unquantised, such as: blocks.0, cross_attn",
                    tooltip="Layers to leave unquantised, on lines or between commas: blocks.0, cross_attn, "
                    "blocks.3?.ffn. Usually empty.",
                    advanced=True,
                ),
                error_budget_input("A block with a linear that is further off multiplies in 16 bits."),
            ],
            outputs=[model_output("A patched copy. The input model is unchanged.")],
        )

    @classmethod
    def execute(cls, model: Any, keep_exact: str = "", error_budget: float = patches.ERROR_BUDGET) -> io.NodeOutput:
        return io.NodeOutput(patches.patch_linears(model, keep_exact, error_budget))
