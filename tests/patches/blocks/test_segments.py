"""Self-attention over several segments, against the same in plain PyTorch."""

import pytest
import torch

from harness.compare import exact_attention, relative_error
from harness.measure import DEVICE, GPU

OURS = "thyme" if GPU else "reference"


@pytest.mark.parametrize(("backend", "keep"), [(OURS, None), ("exact", None), (OURS, 0.999)])
@pytest.mark.parametrize("valid", [None, 41])
def test_segments_with_their_own_weights_norms_and_padding_attend_to_each_other(
    host, thyme, chunk_rows, monkeypatch, backend, keep, valid
):
    parts, plain = host.module("patches.blocks.self_attention"), host.module("patches.blocks.sublayer").Sublayer
    monkeypatch.setattr(host.module("kernels.sparse"), "_is_faster", lambda *_: True)
    chunk_rows(128)
    model = thyme.attention(thyme.model("wan"), backend, error_budget=0)
    model = thyme.sparse(model, backend, keep=keep, start_percent=0, error_budget=0) if keep else model

    def run(network, options):
        context = next(iter(host.module("patches.hosts.comfy.hooks")._session_of(model.model).plan.contexts.values()))
        modules, generator = [block.self_attn for block in network.blocks], torch.Generator().manual_seed(0)
        projections = [
            parts.Projections([each.q, each.k, each.v], (each.norm_q, each.norm_k), each.o) for each in modules
        ]
        inputs = [
            torch.randn(tokens, 256, generator=generator).to(DEVICE, context.config.dtype) for tokens in (77, 300)
        ]
        outputs = list(map(torch.empty_like, inputs))
        segments = [
            parts.Segment(plain(inputs[0], outputs[0]), None, 0, valid),
            parts.Segment(plain(inputs[1], outputs[1]), None, 1),
        ]
        parts.SelfAttention(network.blocks, projections, 2, False, context).stream([segments])

        pairs = list(zip(modules, inputs, strict=True))
        q = torch.cat([each.norm_q(each.q(x)) for each, x in pairs])
        pairs[0] = modules[0], inputs[0][:valid]
        k, v = torch.cat([each.norm_k(each.k(x)) for each, x in pairs]), torch.cat([each.v(x) for each, x in pairs])
        attended = (
            exact_attention(*(x.view(1, -1, 2, 128) for x in (q, k, v)))[0].flatten(1).to(q.dtype).split([77, 300])
        )
        return [relative_error(out, each.o(x)) for out, each, x in zip(outputs, modules, attended, strict=True)]

    assert max(thyme.during(model, run)) < (0.01 if backend == "exact" else 0.05)
