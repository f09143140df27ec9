"""H3 with all its blocks, on a card that a ballast tensor leaves too small for the weights."""

import torch

from harness.compare import relative_error
from harness.measure import DEVICE, GPU, metered

from ..report import Figures
from .bench import Bench
from .stacks import Stack
from .workloads import Workload, deep_model

BLOCKS = 50
CARD_BYTES = 12 << 30


def compare(bench: Bench, workload: Workload) -> None:
    bench.checkpoints.release()
    model = deep_model(bench.host, workload, BLOCKS, "int8")
    bench.checkpoints.release()
    taken = max(0, torch.cuda.mem_get_info()[1] - CARD_BYTES) if GPU else 0
    ballast = torch.empty(taken, dtype=torch.uint8, device=DEVICE)
    samples = []

    def row(name: str, stack: Stack) -> Figures:
        if stack.checkpoint != "int8":
            raise ValueError("this case has only an INT8 checkpoint")
        bench.checkpoints.release()  # every stack starts from an empty card
        patched, forwards = metered(stack.apply(bench.host, model))
        samples.append(bench.sample(workload, patched, steps=2))
        return {
            **bench.cost(name, forwards[1:], BLOCKS),
            "weights_on_card_mib": patched.loaded_size() >> 20,
            "ballast_mib": ballast.numel() >> 20,
            "from_first_stack": relative_error(samples[-1], samples[0]),
            "right": samples[-1].isfinite().all().item(),
        }

    bench.each_stack("h3", ("kj-chunks", "thyme"), row)
    bench.checkpoints.release()
