"""Our fused norm and RoPE, in Sage's layout, against comfy-kitchen's norm and RoPE followed by Sage's quantisers."""

import pytest
import torch

from comfy_thyme.kernels.attention.norm_rope import NormRope, rope_table
from comfy_thyme.kernels.attention.norm_rope_kernel import sage_quantize
from comfy_thyme.kernels.attention.sage import installed
from comfy_thyme.kernels.attention.sage.archs import LOOPS

pytestmark = pytest.mark.gpu
HEADS, DIM, TURNED, EPS = 8, 128, 96, 1e-6


@pytest.mark.parametrize("tokens", [1, 31, 32, 33, 127, 128, 129, 37_810])
@pytest.mark.parametrize("loop", [LOOPS["hopper"], LOOPS["fp8-short-sum"]], ids=["sm90", "sm89"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_codes_and_scales_are_bit_identical(tokens, loop, dtype):
    kitchen = pytest.importorskip("comfy_kitchen")
    quant = pytest.importorskip("sageattention.quant", reason="needs SageAttention 2")
    assert installed.has_compiled_kernels()
    torch.manual_seed(tokens)
    fused = torch.randn(1, tokens, 3, HEADS, DIM, dtype=dtype, device="cuda")
    weights = (torch.rand(2, DIM, device="cuda") + 0.5).to(dtype)
    mean = torch.randn(1, HEADS, DIM, dtype=dtype, device="cuda") / 4
    angles = torch.rand(1, tokens, TURNED // 2, device="cuda") * 6
    rope = rope_table(angles).to(dtype)

    q, k, _ = fused.unbind(2)
    q_norm_rope, k_norm_rope = (NormRope(weight, EPS, rope, split_half=True) for weight in weights)
    found = (
        *sage_quantize(q, q_norm_rope, loop.query_group, loop.query_block),
        *sage_quantize(k, k_norm_rope, loop.key_block, loop.key_block, mean),
    )

    q, k = fused[:, :, 0], fused[:, :, 1]
    kitchen.rms_rope_split_half_(q, k, rope[:, :, None], weights[0], weights[1], epsilon=EPS, rot_dim=TURNED)
    expected = quant.per_warp_int8(q, k, mean[:, None], loop.query_block, loop.query_group, loop.key_block, "NHD")
    names = "Q's codes", "Q's scales", "K's codes", "K's scales"
    assert [x.shape for x in found] == [x.shape for x in expected]
    differing = {name: int((a != b).sum()) for name, a, b in zip(names, found, expected, strict=True)}
    assert differing == dict.fromkeys(names, 0)
