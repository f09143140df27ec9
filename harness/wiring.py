"""Thyme's nodes as a user wires them, on our kernels where there is a GPU and else on `reference`."""

from typing import Any

from .host import Host, Model
from .measure import GPU

BACKEND = "thyme" if GPU else "reference"  # on the tests' short sequences, `auto` would choose others


class Wiring:
    host: Host

    def select(self, model: Model, attention: str = BACKEND) -> Model:
        return self.host.node("ThymeBackendSelector", model, attention=attention, linear=BACKEND)

    def attention(self, model: Model, backend: str = BACKEND, **inputs: Any) -> Model:
        return self.host.node("ThymeSagePatch", self.select(model, backend), **inputs)

    def sparse(self, model: Model, backend: str = BACKEND, **inputs: Any) -> Model:
        return self.host.node("ThymeSparsePatch", self.select(model, backend), **inputs)

    def linears(self, model: Model, **inputs: Any) -> Model:
        return self.host.node("ThymeConvRotPatch", self.select(model), **inputs)

    def both(self, model: Model, backend: str = BACKEND, keep_exact: str = "", **inputs: Any) -> Model:
        return self.attention(self.linears(model, keep_exact=keep_exact), backend, **inputs)
