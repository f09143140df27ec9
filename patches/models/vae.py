"""The VAEs that Thyme knows."""

from ..settings import Module
from ..vae.coder import Coder
from .h3 import vae as h3
from .wan import vae as wan

CODERS: dict[tuple[type, ...], tuple[type[Coder], ...]] = {
    wan.NETWORKS: (wan.WanEncoder, wan.WanDecoder),
    h3.NETWORKS: (h3.H3Encoder, h3.H3Decoder),
}


def coders_of(network: Module) -> dict[str, type[Coder]]:
    """By their method. None for a VAE of another kind."""
    return {coder.method: coder for kinds, coders in CODERS.items() if type(network) in kinds for coder in coders}
