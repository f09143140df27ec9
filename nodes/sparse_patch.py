from typing import Any

from comfy_api.latest import io

from ..patches import apply as patches
from .sockets import error_budget_input, model_input, model_output


class ThymeSparsePatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ThymeSparsePatch",
            display_name="Thyme Sparse Attention",
            category="Thyme",
            description="Attends only to the keys that matter most, in 8 bits. "
            "Much faster on long clips, and it changes the picture.",
            search_aliases=[
                "sparse attention",
                "block sparse",
                "sol attention",
                "sparge",
                "radial attention",
                "speed up",
            ],
            inputs=[
                model_input("Any model, WanVideoWrapper's too. It needs no other node of Thyme's."),
                _share(
                    "keep",
                    patches.KEEP,
                    0.01,
                    "The mean share of key blocks that are attended to exactly. "
                    "The others count through a summary. More is closer to dense, and slower.",
                ),
                _share(
                    "start_percent",
                    0.2,
                    0.0,
                    "Steps before this share of the whole schedule stay dense, as they set the motion.",
                ),
                _share("end_percent", 1.0, 0.0, "Steps from this share of the whole schedule on are dense again."),
                error_budget_input(
                    "A head that is further off gets more key blocks, up to dense.", patches.SPARSE_BUDGET
                ),
            ],
            outputs=[model_output("A patched copy. The input model is unchanged.")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        keep: float = patches.KEEP,
        start_percent: float = 0.2,
        end_percent: float = 1.0,
        error_budget: float = patches.SPARSE_BUDGET,
    ) -> io.NodeOutput:
        return io.NodeOutput(patches.patch_sparse(model, keep, start_percent, end_percent, error_budget))


def _share(name: str, default: float, least: float, tooltip: str) -> io.Float.Input:
    return io.Float.Input(name, default=default, min=least, max=1.0, step=0.01, round=0.001, tooltip=tooltip)
