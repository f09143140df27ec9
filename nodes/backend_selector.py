from typing import Any

from comfy_api.latest import io

from ..patches import apply as patches
from .sockets import model_input, model_output


class ThymeBackendSelector(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ThymeBackendSelector",
            display_name="Thyme Backend Selector",
            category="Thyme",
            description="Chooses the kernels that Thyme's patches run on. Without this node both are auto.",
            search_aliases=["attention backend", "sage attention", "comfy kitchen", "kernel"],
            inputs=[
                model_input("The model, before or after Thyme's patches."),
                io.Combo.Input(
                    "attention",
                    options=["auto", "thyme", "sage", "kitchen", "exact", "reference"],
                    default="auto",
                    tooltip="auto takes the fastest that passed its check on this card. exact is ComfyUI's own "
                    "attention. reference is Thyme's arithmetic in plain PyTorch, and very slow.",
                ),
                io.Combo.Input(
                    "linear",
                    options=["auto", "thyme", "kitchen", "reference"],
                    default="auto",
                    tooltip="auto takes the fastest that passed its check on this card. "
                    "reference is Thyme's arithmetic in plain PyTorch, and very slow.",
                ),
                io.Boolean.Input(
                    "measure_again",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Forgets the stored checks and timings, so that they are made again. Then turn it off.",
                ),
            ],
            outputs=[model_output("A copy that carries the choice.")],
        )

    @classmethod
    def execute(
        cls, model: Any, attention: str = "auto", linear: str = "auto", measure_again: bool = False
    ) -> io.NodeOutput:
        return io.NodeOutput(patches.select_backends(model, attention, linear, measure_again))
