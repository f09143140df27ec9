"""Activations that trained models have and that 8-bit attention finds hard, for the trial, the tests and benchmarks.

Each takes Gaussian q, k and v, as float32 [1, tokens, heads, dim], changes them in place, and gives the rows to judge.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

SINK_NORM, SINK_VALUE = 30.0, 0.02
TEXT, AUDIO = 100, 414
ALL = slice(None)


def add_sinks(q: Tensor, k: Tensor, v: Tensor, share: float, at: slice = slice(1), mean: float = 0.0) -> slice:
    """Keys that lie along a direction which all queries share, take this share of the attention, and have little V."""
    tokens, dim = k.shape[1], k.shape[3]
    direction = k[:, :1] / k[:, :1].norm(dim=3, keepdim=True)
    # An ordinary key weighs the root of e on average.
    logit = math.log(share / (1 - share) * tokens * math.e**0.5 / len(range(tokens)[at]))
    q += direction * (logit * dim**0.5 / SINK_NORM)
    k[:, at] = direction * SINK_NORM + k[:, at] * (len(range(tokens)[at]) > 1) / 4
    v += mean
    v[:, at] *= SINK_VALUE
    return ALL


def add_segments(q: Tensor, k: Tensor, v: Tensor, video_gain: float) -> slice:
    """Text, audio and video, each attending mostly to its own kind, with a mean of V of its own. Gives audio's rows."""
    audio = slice(TEXT, TEXT + AUDIO)
    for part in (slice(TEXT), audio, slice(audio.stop, None)):
        kind, mean = (x[:, part][:, :1].roll(1, 3) for x in (k, v))
        q[:, part] += kind
        k[:, part] += kind
        v[:, part] += mean
    v[:, audio.stop :] *= video_gain
    return audio


def add_unattended_values(q: Tensor, k: Tensor, v: Tensor, at: slice) -> slice:
    """Tokens with a thousand times the V, which every query turns away from."""
    direction = q[:, :1] / q[:, :1].norm(dim=3, keepdim=True)
    q += 8 * direction
    k[:, at] -= SINK_NORM * direction
    v[:, at] *= 1000
    return ALL


def add_drift(q: Tensor, k: Tensor, v: Tensor) -> slice:
    """V grows a hundredfold along the sequence, and queries attend to their neighbours. Gives the quietest rows."""
    tokens = k.shape[1]
    angles = torch.linspace(0, math.pi, tokens, device=k.device)[:, None] * torch.arange(1, 9, device=k.device)
    place = 3.5 * torch.cat([angles.cos(), angles.sin()], 1)[:, None]
    q[..., :16] += place
    k[..., :16] += place
    v *= torch.logspace(0, 2, tokens, device=k.device)[:, None, None]
    return slice(tokens // 8)


# Names are worded to fit "on ...".
HARD_INPUTS: dict[str, Callable[[Tensor, Tensor, Tensor], slice]] = {
    "a sink with 50%": partial(add_sinks, share=0.5),
    "a sink with 90%": partial(add_sinks, share=0.9),
    "a sink with 90% and a mean in V": partial(add_sinks, share=0.9, mean=0.5),
    "a sink with 99% and a mean in V": partial(add_sinks, share=0.99, mean=0.5),
    "four sinks": partial(add_sinks, share=0.9, at=slice(4)),
    "eight sinks far in": partial(add_sinks, share=0.9, at=slice(1020, 1028)),
    "audio beside video with 10 times its V": partial(add_segments, video_gain=10),
    "audio beside video with 30 times its V": partial(add_segments, video_gain=30),
    "huge values that no query attends to": partial(add_unattended_values, at=slice(16, None, 1650)),
    "values that drift in size": add_drift,
}
