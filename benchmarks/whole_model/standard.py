"""Every stack on one workload: time a block, peak memory, and the distance from stock BF16."""

from torch import Tensor

from harness import models
from harness.compare import relative_error
from harness.measure import DEVICE, metered

from ..report import Figures
from .bench import Bench
from .probes import BlockUpdate
from .stacks import STACKS as SETUPS
from .stacks import Stack
from .workloads import Workload

STEPS = 4
STACKS = ("stock", "kitchen", "kj-chunks", "kj-sage", "thyme", "thyme-lowest", "thyme-sage", "thyme-bf16", "thyme-mma")
LORA_STACKS = ("stock", "kj-sage", "thyme")
LORA_RANK, LORA_SIZE = 64, 0.1
SAMPLE_LIMIT, UPDATE_LIMIT = 0.012, 0.03


class Reference:
    """Keeps the `stock` row's results, and gives each later row's distance from them."""

    def __init__(self) -> None:
        self.stock: tuple[Tensor, Tensor] | None = None

    def errors(self, name: str, sample: Tensor, update: Tensor) -> Figures:
        if name == "stock":
            self.stock = sample, update
        if name == "stock" or self.stock is None:
            return {}
        sample_error = relative_error(sample, self.stock[0])
        update_error = relative_error(update, self.stock[1]) if len(update) else None
        figures = {"sample_error": sample_error, "update_error": update_error}
        if name.startswith("thyme"):
            figures["right"] = sample_error <= SAMPLE_LIMIT and update_error <= UPDATE_LIMIT
        return figures


def compare(bench: Bench, workload: Workload, loras: int = 0, without_loras: str = "", setup: str = "") -> None:
    """`without_loras` names the case against which the LoRAs' cost is given, if it has run.

    `setup` names other stacks than the family's, all of which run.
    """
    reference = Reference()
    lora_files = _write_loras(bench, workload, loras)

    def row(name: str, stack: Stack) -> Figures:
        model = bench.checkpoints.get(workload, stack.checkpoint)
        for file in lora_files:
            model = bench.host.node("LoraLoaderModelOnly", model, lora_name=file)
        model, forwards = metered(stack.apply(bench.host, model))
        update = BlockUpdate()
        sample = bench.sample(workload, update.watching(model), bench.report.options.steps)
        figures = bench.cost(name, forwards[1:], workload.blocks)
        if plain_ms := bench.report.find(without_loras, name).get("ms"):
            figures["of_time_without"] = figures["ms"] / plain_ms
        return figures | reference.errors(name, sample, update.rows)

    default = list(SETUPS[setup]) if setup else LORA_STACKS if loras else STACKS
    bench.each_stack(setup or workload.family, default, row)


def _write_loras(bench: Bench, workload: Workload, count: int) -> list[str]:
    with DEVICE:
        loras = [models.lora(workload.weights(), LORA_RANK, LORA_SIZE, seed=seed + 1) for seed in range(count)]
    return [bench.host.put("loras", f"lora-{index}", lora) for index, lora in enumerate(loras)]
