from typing import Any

from comfy_api.latest import io

from ..patches import apply as patches
from .sockets import error_budget_input, model_input, model_output


class ThymeSagePatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ThymeSagePatch",
            display_name="Thyme INT8 Attention",
            category="Thyme",
            description="Runs self-attention in 8 bits, a chunk at a time. SageAttention need not be installed.",
            search_aliases=["sage attention", "sageattention", "int8 attention", "speed up", "low vram"],
            inputs=[
                model_input("Any model, WanVideoWrapper's too. Wan, MiniMax H3 and LTX-2 also save memory."),
                io.Combo.Input(
                    "precision",
                    options=list(patches.PRECISIONS),
                    default="fast",
                    tooltip="On an H100, accurate is about twice as close to exact attention, and a tenth slower. "
                    "On RTX cards Thyme's kernel is the same for both, and accurate only rules out other "
                    "packages' less accurate ones.",
                ),
                io.Combo.Input(
                    "memory",
                    options=list(patches.MEMORY_MODES),
                    default="balanced",
                    tooltip="lowest works in smaller chunks: a little slower, with the smallest peak.",
                ),
                error_budget_input(
                    "A block with a head further off moves to closer arithmetic, and the step is run again."
                ),
            ],
            outputs=[model_output("A patched copy. The input model is unchanged.")],
        )

    @classmethod
    def execute(
        cls, model: Any, precision: str = "fast", memory: str = "balanced", error_budget: float = patches.ERROR_BUDGET
    ) -> io.NodeOutput:
        return io.NodeOutput(patches.patch_attention(model, precision, memory, error_budget))
