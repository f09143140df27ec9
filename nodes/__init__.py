"""The nodes: schemas and tooltips. The work is in `patches`."""

from comfy_api.latest import ComfyExtension, io

from .backend_selector import ThymeBackendSelector
from .compare import ThymeCompare
from .convrot_patch import ThymeConvRotPatch
from .report import ThymeReport
from .sage_patch import ThymeSagePatch
from .save_checkpoint import ThymeSaveCheckpoint
from .sparse_patch import ThymeSparsePatch
from .vae_patch import ThymeVaePatch


class ThymeExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            ThymeSagePatch,
            ThymeConvRotPatch,
            ThymeBackendSelector,
            ThymeSparsePatch,
            ThymeVaePatch,
            ThymeReport,
            ThymeCompare,
            ThymeSaveCheckpoint,
        ]
