import re

import pytest
import torch

from comfy_thyme.kernels import BackendUnavailableError, attend, attention, dispatch, linear, notices
from comfy_thyme.kernels.attention import thyme as thyme_attention
from comfy_thyme.kernels.attention.backend import MASK
from comfy_thyme.kernels.backend import Call
from comfy_thyme.kernels.cards import Card
from comfy_thyme.kernels.dispatch import Dispatcher
from comfy_thyme.kernels.jit import KernelError, build
from comfy_thyme.kernels.linear import thyme as thyme_linear

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def on_card(monkeypatch, waive_trials):
    """Fresh dispatchers for our own backends, on a card that is only described: kernels are built, not loaded."""

    def describe(card, load=None):
        waive_trials()
        monkeypatch.setattr(dispatch, "card_of", lambda _: card)
        monkeypatch.setattr(dispatch, "_dispatchers", {})
        monkeypatch.setattr(notices, "_recorded", [])
        for module in (thyme_attention, thyme_linear):
            monkeypatch.setattr(module, "load", load or (lambda variant, _: build(variant, card.arch)))
        return [
            Dispatcher(real.operation, [real.backends[name] for name in ("thyme", "thyme-mma", "exact")], real.spec_for)
            for real in (attention.dispatcher, linear.dispatcher)
        ]

    return describe


def choices(dispatchers, requested="auto"):
    calls = Call(DEVICE, torch.float16, 128), Call(DEVICE, torch.float16, 5120)
    return [dispatcher.choose(requested, call).name for dispatcher, call in zip(dispatchers, calls, strict=True)]


@pytest.mark.parametrize("requested", ["auto", "thyme"])
@pytest.mark.parametrize(("arch", "name"), [(86, "thyme-mma"), (90, "thyme"), (120, "thyme-mma")])
def test_each_card_gets_its_family_without_a_notice(on_card, requested, arch, name):
    assert choices(on_card(Card("cuda", "a card", arch)), requested) == [name, name]
    assert notices.recorded() == []


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (Card("cuda", "RTX 2080", 75), "sm75.*RTX 30 or newer"),
        (Card("hip", "Radeon"), "needs an NVIDIA GPU.*ROCm build"),
    ],
)
def test_a_card_without_kernels_falls_back_aloud_unless_we_were_named(on_card, card, cause):
    dispatchers = on_card(card)
    assert choices(dispatchers) == ["exact", "exact"]
    assert [bool(re.search(cause, message)) for message in notices.recorded()] == [True, True]
    with pytest.raises(BackendUnavailableError, match=f"{cause}.*Choose 'auto'"):
        choices(dispatchers, "thyme")


def test_a_kernel_that_fails_to_load_falls_back_with_the_reason(on_card):
    def fail(*_):
        raise KernelError("device kernel image is invalid")

    assert choices(on_card(Card("cuda", "a card", 89), fail)) == ["exact", "exact"]
    assert ["image is invalid" in message for message in notices.recorded()] == [True, True]


def test_a_first_load_on_a_full_card_is_tried_again_in_the_next_run(on_card):
    free = []

    def load(*_):
        if not free:
            raise KernelError("cuModuleLoadData failed with CUDA error 2: out of memory")

    dispatchers = on_card(Card("cuda", "a card", 89), load)
    with notices.Journal().open():
        assert choices(dispatchers) == ["exact", "exact"]
        free.append(True)
        assert choices(dispatchers) == ["exact", "exact"]  # a run keeps its choice
    assert ["the next run tries again" in message for message in notices.recorded()] == [True, True]
    with (journal := notices.Journal()).open():
        assert choices(dispatchers) == ["thyme-mma", "thyme-mma"]
    assert not journal.notices


def test_a_declined_call_goes_to_exact_with_one_notice(on_card):
    dispatcher, _ = on_card(Card("cuda", "a card", 89))
    for dtype in (torch.float16, torch.bfloat16, torch.float16):
        assert dispatcher.choose("thyme", Call(DEVICE, dtype, 128, (MASK,))).name == "exact"
    assert notices.recorded() == ["attention runs on exact, not on thyme (it does not support a mask)"]


def test_auto_never_picks_the_reference_for_attention():
    q = torch.randn(1, 9, 2, 64).bfloat16()
    assert torch.equal(attend(q, q, q), attend(q, q, q, backend="exact"))
    assert not torch.equal(attend(q, q, q), attend(q, q, q, backend="reference"))
