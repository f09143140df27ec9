"""Sockets that nodes share. A model is ComfyUI's or WanVideoWrapper's, and comes back as the same kind."""

from comfy_api.latest import io

from ..patches.apply import ERROR_BUDGET

_EITHER_MODEL = io.MatchType.Template("model", [io.Model, io.Custom("WANVIDEOMODEL")])


def model_input(tooltip: str) -> io.MatchType.Input:
    return io.MatchType.Input("model", template=_EITHER_MODEL, tooltip=tooltip)


def error_budget_input(tooltip: str, default: float = ERROR_BUDGET) -> io.Float.Input:
    return io.Float.Input(
        "error_budget",
        default=default,
        min=0.0,
        max=1.0,
        step=0.005,
        round=0.001,
        optional=True,
        advanced=True,
        tooltip=f"{tooltip} This is the relative error on a sample of its tokens. 0 turns the guard off.",
    )


def model_output(tooltip: str) -> io.MatchType.Output:
    return io.MatchType.Output(_EITHER_MODEL, display_name="model", tooltip=tooltip)
