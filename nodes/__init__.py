"""The nodes: schemas and tooltips. The work is in `patches`."""

from comfy_api.latest import ComfyExtension, io

from .backend_selector import ThymeBackendSelector
from .convrot_patch import ThymeConvRotPatch
from .sage_patch import ThymeSagePatch


class ThymeExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ThymeSagePatch, ThymeConvRotPatch, ThymeBackendSelector]
