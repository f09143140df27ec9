"""The normed causal convolutions of video VAEs: the choice of a backend."""

import torch

from ..backend import Call
from ..dispatch import Dispatcher
from .backend import FAST, ConvolutionBackend, ExactConvolution
from .reference import ReferenceConvolution
from .thyme import CudnnConvolution, ThymeConvolution
from .trial_spec import ConvolutionTrialSpec

EXACT = ExactConvolution()
BACKENDS: tuple[ConvolutionBackend, ...] = (
    ThymeConvolution(hopper=True),
    ThymeConvolution(hopper=False),
    CudnnConvolution(),
    EXACT,
    ReferenceConvolution(),
)
dispatcher = Dispatcher("convolution", BACKENDS, ConvolutionTrialSpec.of)


def call_of(device: torch.device, dtype: torch.dtype, inputs: int, outputs: int, fast: bool) -> Call:
    return Call(device, dtype, inputs, (FAST,) * fast, (inputs, outputs))
