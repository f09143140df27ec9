"""Every stack on one workload: time a block, peak memory, and the distance from stock BF16."""

from harness import models
from harness.compare import relative_error
from harness.measure import DEVICE, metered

from ..report import Figures
from .bench import Bench
from .probes import BlockUpdate
from .stacks import Stack
from .workloads import Workload

STEPS = 4
STACKS = ("stock", "kj-chunks", "kj-sage", "thyme", "thyme-lowest", "thyme-sage", "thyme-bf16")
LORA_STACKS = ("stock", "kj-sage", "thyme")
LORA_RANK, LORA_SIZE = 64, 0.1
SAMPLE_LIMIT, UPDATE_LIMIT = 0.012, 0.03


def compare(bench: Bench, workload: Workload, loras: int = 0, without_loras: str = "") -> None:
    """`without_loras` names the case against which the LoRAs' cost is given, if it has run."""
    stock = {}
    lora_files = _write_loras(bench, workload, loras)

    def row(name: str, stack: Stack) -> Figures:
        model = bench.checkpoints.get(workload, stack.checkpoint)
        for file in lora_files:
            model = bench.host.node("LoraLoaderModelOnly", model, lora_name=file)
        model, forwards = metered(stack.apply(bench.host, model))
        update = BlockUpdate(model)
        sample = bench.sample(workload, update.model, STEPS)
        figures = bench.cost(name, forwards[1:], workload.blocks)
        if plain_ms := bench.report.find(without_loras, name).get("ms"):
            figures["of_time_without"] = figures["ms"] / plain_ms
        if name == "stock":
            stock.update(sample=sample, update=update.rows)
        elif stock:
            figures["sample_error"] = sample_error = relative_error(sample, stock["sample"])
            figures["update_error"] = update_error = relative_error(update.rows, stock["update"])
            if name.startswith("thyme"):
                figures["right"] = sample_error <= SAMPLE_LIMIT and update_error <= UPDATE_LIMIT
        return figures

    bench.each_stack(workload.family, LORA_STACKS if loras else STACKS, row)


def _write_loras(bench: Bench, workload: Workload, count: int) -> list[str]:
    with DEVICE:
        loras = [models.lora(workload.weights(), LORA_RANK, LORA_SIZE, seed=seed + 1) for seed in range(count)]
    return [bench.host.put("loras", f"lora-{index}", lora) for index, lora in enumerate(loras)]
