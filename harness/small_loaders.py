"""Nodes that load narrow files of the networks that ComfyUI builds only at their published widths."""

from types import SimpleNamespace
from typing import Any

from . import families, small_codecs, vaes


class SmallLoader:
    RETURN_TYPES = ("*",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        return {"required": {"name": ("STRING",)}}

    def load(self, name: str) -> tuple[Any]:
        import nodes

        if name in VAES:
            return (vaes.load(VAES[name]),)
        return (TRANSFORMERS[name].load_file(SimpleNamespace(nodes=nodes), name),)


VAES = {
    "wan_2.1_vae.safetensors": "wan2.1",
    "qwen_image_vae.safetensors": "wan2.1",
    "wan2.2_vae.safetensors": "wan2.2",
    "minimax_h3_video_vae_fp16.safetensors": "h3",
}
TRANSFORMERS = {"qwen_image_edit_2509_fp8_e4m3fn.safetensors": families.QWEN_IMAGE}
NODE_CLASS_MAPPINGS = {"SmallLoader": SmallLoader, **small_codecs.NODE_CLASS_MAPPINGS}
