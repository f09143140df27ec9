"""A block's attention and MLP, each against the host's own on the same input."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from harness.compare import relative_error

from ..report import Figures
from .bench import Bench
from .probes import sampled_rows, watch
from .stacks import Stack
from .workloads import Workload

STACKS = ("kj-sage", "thyme", "thyme-sage")
SUBLAYERS = {"h3": {"attention": "attn", "mlp": "mlp"}, "wan": {"attention": "self_attn", "mlp": "ffn"}}
LIMITS = {"attention": 0.05, "mlp": 0.025}


def compare(bench: Bench, workload: Workload) -> None:
    sublayers = SUBLAYERS[workload.family]
    calls = _stock_calls(bench, workload)

    def row(name: str, stack: Stack) -> Figures:
        errors = {}

        def replay(block: Module, _: object, block_kwargs: dict[str, Any]) -> None:
            for sublayer, attribute in sublayers.items():
                (x, *args), kwargs, expected = calls[sublayer]
                if "transformer_options" in kwargs:
                    kwargs = kwargs | {"transformer_options": block_kwargs["transformer_options"]}
                result = getattr(block, attribute)(x.clone(), *args, **kwargs)
                errors[sublayer] = relative_error(sampled_rows(result), expected)

        bench.sample(workload, watch(bench.patched(workload, stack), replay), steps=1)
        right = (
            all(errors[sublayer] <= limit for sublayer, limit in LIMITS.items()) if name.startswith("thyme") else None
        )
        return {f"{sublayer}_error": error for sublayer, error in errors.items()} | {"right": right}

    bench.each_stack(workload.family, STACKS, row)


def _stock_calls(bench: Bench, workload: Workload) -> dict[str, tuple[tuple[Any, ...], dict[str, Any], Tensor]]:
    """Each sublayer's arguments, and a sample of its result, in the stock model's first block."""
    calls, hooks = {}, []

    def attach(block: Module, *_: object) -> None:
        for sublayer, attribute in SUBLAYERS[workload.family].items():

            def record(_: Module, args: Any, kwargs: Any, result: Tensor, sublayer: str = sublayer) -> None:
                calls[sublayer] = args, kwargs, sampled_rows(result)

            hooks.append(getattr(block, attribute).register_forward_hook(record, with_kwargs=True))

    def detach(*_: object) -> None:
        for hook in hooks:
            hook.remove()

    bench.sample(workload, watch(bench.checkpoints.get(workload, "bf16"), attach, detach), steps=1)
    return calls
