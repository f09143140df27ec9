"""Attention backends that go wrong as real ones have. The trial's child process imports this too."""

import importlib
import os
import time

import torch

Exact = importlib.import_module(f"{os.environ['THYME_TEST_PACK']}.kernels.attention.exact").ExactAttention


class Sound(Exact):
    plain = False

    def __init__(self):
        self.name = type(self).__name__


class RaisesAtImport(Sound):
    def unavailable(self, card):
        raise OSError("DLL load failed")


class Aborts(Sound):
    def attend(self, *_):
        os.abort()


class Hangs(Sound):
    patience = 2.0

    def attend(self, *_):
        time.sleep(600)


class GivesNan(Sound):
    def attend(self, q, *rest):
        return super().attend(q, *rest).index_fill(1, torch.tensor([q.shape[1] - 1], device=q.device), torch.nan)


class LooksRight(Sound):
    """Keys of zeros pad its last tile, and take part in the softmax."""

    def attend(self, q, k, v, *rest):
        k, v = (torch.cat([x, torch.zeros_like(x[:, : -x.shape[1] % 128])], 1) for x in (k, v))
        return super().attend(q, k, v, *rest)


class WritesIntoK(Sound):
    def attend(self, q, k, v, *rest):
        return super().attend(q, k.sub_(k.mean(1, keepdim=True)), v, *rest)


class PoisonsTheContext(Sound):
    def attend(self, q, *_):
        # One element keeps a CPU to one thread: Wine can crash when several throw at once.
        return q[0, 0, 0, :1][torch.tensor([99], device=q.device)]
