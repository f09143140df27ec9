"""Thyme: INT8 attention and ConvRot INT8 linears for ComfyUI."""

from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported late, so that `kernels` and `doctor` work without ComfyUI.
    from .nodes import ThymeExtension

    return ThymeExtension()
