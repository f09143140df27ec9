"""The model socket of the nodes that take ComfyUI's model or WanVideoWrapper's, and give back the same kind."""

from comfy_api.latest import io

_EITHER_MODEL = io.MatchType.Template("model", [io.Model, io.Custom("WANVIDEOMODEL")])


def model_input(tooltip: str) -> io.MatchType.Input:
    return io.MatchType.Input("model", template=_EITHER_MODEL, tooltip=tooltip)


def model_output(tooltip: str) -> io.MatchType.Output:
    return io.MatchType.Output(_EITHER_MODEL, display_name="model", tooltip=tooltip)
