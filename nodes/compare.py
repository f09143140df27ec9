from typing import Any

from comfy_api.latest import io, ui

from ..patches.hosts.comfy.compare import compare
from ..patches.report.comparison import comparison_text, side_by_side


class ThymeCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ThymeCompare",
            display_name="Thyme Compare",
            category="Thyme",
            description="Runs a few of your own steps through two models, and shows their speed, VRAM and difference.",
            search_aliases=["benchmark", "speed test", "a/b test", "compare models", "seconds per step"],
            inputs=[
                io.Model.Input("model", tooltip="The model with Thyme's nodes."),
                io.Model.Input("baseline", tooltip="The loader's model, or one with another pack's nodes."),
                io.Conditioning.Input("positive", tooltip="The prompt that your sampler gets."),
                io.Latent.Input("latent", tooltip="The latent that your sampler gets, at its full size."),
                io.Int.Input(
                    "steps",
                    default=3,
                    min=2,
                    max=100,
                    optional=True,
                    tooltip="Steps in each turn. The first is not timed. More give a clearer preview.",
                ),
                io.Int.Input(
                    "turns",
                    default=2,
                    min=1,
                    max=10,
                    optional=True,
                    advanced=True,
                    tooltip="How often each model runs. Its fastest turn counts.",
                ),
                io.Int.Input(
                    "noise",
                    default=0,
                    min=0,
                    max=2**32 - 1,
                    optional=True,
                    advanced=True,
                    tooltip="The seed of the noise that both start from.",
                ),
            ],
            outputs=[
                io.String.Output(
                    display_name="text", tooltip="The result, with the card and the kernels, ready to paste."
                ),
                io.Image.Output(display_name="previews", tooltip="Both latents' previews, the model's on the left."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls, model: Any, baseline: Any, positive: Any, latent: Any, steps: int = 3, turns: int = 2, noise: int = 0
    ) -> io.NodeOutput:
        if steps < 2 or turns < 1:
            raise ValueError(
                f"steps must be at least 2, as the first is not timed, and turns 1; not {steps} and {turns}"
            )
        ours, theirs = contestants = compare([model, baseline], positive, latent, steps, turns, noise)
        text, picture = comparison_text(ours, theirs, steps), side_by_side(contestants)
        shown = ui.PreviewImage(picture).as_dict()["images"]
        return io.NodeOutput(text, picture, ui={"text": (text,), "thyme_previews": shown})
