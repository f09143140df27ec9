from typing import Any

from comfy_api.latest import io

from ..patches.hosts.comfy.vae import VAE_BACKENDS, VAE_PRECISIONS, patch_vae


class ThymeVaePatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ThymeVaePatch",
            display_name="Thyme VAE",
            category="Thyme",
            description="Encodes and decodes with fused kernels, in less memory and with no seams. "
            "For the VAEs of Wan 2.1, Wan 2.2 and MiniMax H3; any other passes through.",
            search_aliases=["fast vae", "vae decode", "vae encode", "tiled vae", "low vram", "speed up"],
            inputs=[
                io.Vae.Input("vae", tooltip="From the VAE loader."),
                io.Combo.Input(
                    "precision",
                    options=list(VAE_PRECISIONS),
                    default=VAE_PRECISIONS[0],
                    tooltip="accurate keeps the weights' own precision. fast decodes in 8 bits, "
                    "but only if a piece of your clip then comes out at 40 dB or more.",
                ),
                io.Combo.Input(
                    "backend",
                    options=list(VAE_BACKENDS),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="auto takes the fastest kernels that passed their check on this card. "
                    "exact is PyTorch's own. reference is Thyme's arithmetic in plain PyTorch, and slow.",
                ),
            ],
            outputs=[io.Vae.Output(display_name="vae", tooltip="A patched copy. The input VAE is unchanged.")],
        )

    @classmethod
    def execute(cls, vae: Any, precision: str = "accurate", backend: str = "auto") -> io.NodeOutput:
        return io.NodeOutput(patch_vae(vae, precision, backend))
