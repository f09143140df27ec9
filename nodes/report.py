from typing import Any

from comfy_api.latest import io

from ..patches.hosts.comfy.vae import record_of
from ..patches.report.text import error_plot, report_on
from ..patches.report.vae import vae_report


class ThymeReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        anything = io.MatchType.Template("passthrough")
        return io.Schema(
            node_id="ThymeReport",
            display_name="Thyme Report",
            category="Thyme",
            description="Shows what ran when the model was last sampled, and why. The text is fit for a bug report.",
            search_aliases=["diagnostics", "debug", "bug report", "fallbacks", "which attention", "int8 status"],
            inputs=[
                io.MultiType.Input(
                    "model", [io.Model, io.Custom("WANVIDEOMODEL")], tooltip="The model that the sampler gets."
                ),
                io.MatchType.Input(
                    "passthrough",
                    anything,
                    optional=True,
                    tooltip="The sampler's output, or anything made from it, so that the report comes after sampling.",
                ),
                io.Vae.Input("vae", optional=True, tooltip="From Thyme VAE. Then give passthrough the decoded images."),
            ],
            outputs=[
                io.MatchType.Output(anything, display_name="passthrough", tooltip="The same value, unchanged."),
                io.String.Output(display_name="text", tooltip="The report, with no folder names in it."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        # Without a passthrough, no input changes when the model is sampled again.
        # The NaN must be a new object: the host's cache takes math.nan as equal to itself.
        return 0.0 if "passthrough" in inputs else float("nan")

    @classmethod
    def execute(cls, model: Any, passthrough: Any = None, vae: Any = None) -> io.NodeOutput:
        text = report_on(model) + ("" if vae is None else f"\n\n{vae_report(record_of(vae))}")
        return io.NodeOutput(passthrough, text, ui={"text": (text,), "thyme_errors": error_plot(model)})
