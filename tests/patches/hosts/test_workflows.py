"""Life in a workflow: branches, other packs' patches, interruptions."""

import gc
import types

import pytest
import torch

from harness import models
from harness.compare import relative_error
from harness.measure import GPU

BLOCK = "diffusion_model.blocks.1"


@pytest.mark.parametrize("form", ["plain", "int8"])
@pytest.mark.parametrize("family", ["wan", "h3"])
def test_an_unpatched_branch_is_bit_identical_to_a_fresh_start(thyme, family, form):
    lora = models.lora(thyme.state(family))
    fresh, model = thyme.load(family, form), thyme.load(family, form)
    expected, expected_with_lora = thyme.sample(fresh), thyme.sample(thyme.with_lora(fresh, lora))
    with_lora = thyme.with_lora(model, lora)
    patched = thyme.both(with_lora)
    first = thyme.sample(patched)
    assert torch.equal(thyme.sample(with_lora), expected_with_lora)
    assert torch.equal(thyme.sample(patched), first)
    del patched  # the node is bypassed
    gc.collect()
    assert torch.equal(thyme.sample(model), expected)


def test_nothing_that_a_text_encoder_or_a_vae_runs_on_is_touched(thyme):
    import comfy.ldm.modules.attention
    import comfy.model_patcher
    import comfy.ops

    def shared_state(*_):
        owners = (comfy.ops, comfy.ldm.modules.attention, comfy.model_patcher.ModelPatcher, torch.nn.functional)
        flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.get_default_dtype()
        return [dict(vars(owner)) for owner in owners], flags, torch.get_rng_state().tolist()

    model = thyme.load("wan")
    stock = thyme.during(model, shared_state)
    assert thyme.during(thyme.both(model), shared_state) == stock


@torch.inference_mode()
def test_a_text_encoder_and_a_vae_give_the_same_bits_before_during_and_after_a_patched_run(thyme, monkeypatch):
    import comfy.ops
    from comfy.ldm.wan.vae import WanVAE
    from comfy.text_encoders.t5 import T5

    model, generator = thyme.load("wan"), torch.Generator().manual_seed(0)
    sizes = {"d_model": 256, "d_ff": 256, "d_kv": 128, "num_heads": 2, "num_layers": 1, "vocab_size": 64}
    config = sizes | {"dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True, "model_type": "umt5"}
    with monkeypatch.context() as without_dynamic_vram:  # under it, layers get weights only from a checkpoint
        without_dynamic_vram.setattr("comfy.memory_management.aimdo_enabled", False)
        encoder = T5(config, torch.float32, "cpu", comfy.ops.manual_cast)
        vae = WanVAE(dim=8, z_dim=16, num_res_blocks=1, temperal_downsample=[False, True, True])
    for parameter in (*encoder.parameters(), *vae.parameters()):
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / 8)
    device = model.load_device
    tokens, latent = torch.arange(64, device=device)[None], torch.randn(1, 16, 1, 4, 4, generator=generator).to(device)

    def run(*_):
        return torch.cat([encoder.to(device)(tokens, None)[0].flatten(), vae.to(device).decode(latent).flatten()])

    expected = run()
    assert torch.equal(thyme.during(thyme.both(model), run), expected)
    assert torch.equal(run(), expected)


def override_attention(model):
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda attend, *a, **k: (
        attend(*a, **k) * 4
    )


def scale_self_attention(model):
    model.set_model_attn1_patch(
        lambda call: call["x"] * 4 + 0 * (call["q"].sum() + call["k"].sum()).nan_to_num(0, 0, 0)
    )


def shift_after_cross_attention(model):
    model.set_model_attn2_patch(lambda call: call["x"].roll(1, 1))


def guide_cross_attention(model):
    attention = model.get_model_object(f"{BLOCK}.cross_attn")
    guided = types.MethodType(lambda self, *args, **kwargs: 4 * type(self).forward(self, *args, **kwargs), attention)
    model.add_object_patch(f"{BLOCK}.cross_attn.forward", guided)


def wrap_a_block(model):
    forward = model.get_model_object(f"{BLOCK}.forward")
    model.add_object_patch(f"{BLOCK}.forward", lambda *args, **kwargs: forward(*args, **kwargs).flip(1))


def wrap_a_linear(model):
    forward = model.get_model_object(f"{BLOCK}.self_attn.o.forward")
    model.add_object_patch(f"{BLOCK}.self_attn.o.forward", lambda x: forward(x) * 8)


def reuse_a_blocks_input(model):
    def extrapolate(args, extra):
        return {"img": 2 * extra["original_block"](args)["img"] - 1.5 * args["img"]}

    model.set_model_patch_replace(extrapolate, "dit", "double_block", 1)


def keep_the_stream(model):
    def skip_second_block(call):
        kept.append(call["img"])
        return {"img": kept[-1 - call["block_index"]]}

    kept = []
    model.set_model_double_block_patch(skip_second_block)


def hook_for_one_forward(model):
    def wrapper(apply_model, call):
        with model.get_model_object(f"{BLOCK}.norm2").register_forward_hook(lambda _, __, result: result * 3):
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def replace_the_loop(model):
    network = model.get_model_object("diffusion_model")

    def forward_orig(*args, **kwargs):
        inputs = []
        with (
            network.blocks[1].register_forward_pre_hook(lambda _, args: inputs.append(args[0])),
            network.blocks[1].register_forward_hook(lambda _, __, result: result - inputs[0]),
        ):
            return type(network).forward_orig(network, *args, **kwargs)

    model.add_object_patch("diffusion_model.forward_orig", forward_orig)


ONE_BLOCK_DOWN = {"block": 1, "attention": 1, "mlp": 1, "linear": 4}
OTHER_PACKS = [
    (override_attention, {"override": 2, "mlp": 2, "linear": 16}),
    (scale_self_attention, {"override": 2, "mlp": 2, "linear": 16}),
    (shift_after_cross_attention, {"block": 2}),
    (guide_cross_attention, ONE_BLOCK_DOWN),
    (wrap_a_block, ONE_BLOCK_DOWN),
    (wrap_a_linear, {"block": 1, "override": 1, "mlp": 1, "linear": 7}),
    (reuse_a_blocks_input, {"block": 2}),
    (keep_the_stream, {"block": 2}),
    (hook_for_one_forward, ONE_BLOCK_DOWN),
    (replace_the_loop, {"block": 2}),
]


@pytest.mark.parametrize(("patch", "levels"), OTHER_PACKS, ids=[patch.__name__ for patch, _ in OTHER_PACKS])
def test_another_packs_patch_has_its_effect_before_or_after_ours(thyme, ran, patch, levels):
    def theirs(model):
        model = model.clone()
        patch(model)
        return model

    model, stock = thyme.model("wan"), thyme.stock("wan")
    before, after = thyme.both(theirs(model)), theirs(thyme.both(model))
    expected = thyme.sample(theirs(model))
    assert relative_error(stock, expected) > 0.1
    for patched in (before, after):
        assert relative_error(thyme.sample(patched), expected) < 0.03
        assert ran == levels
    assert torch.equal(thyme.sample(model), stock)


def test_an_interrupt_stops_within_a_block_and_spoils_nothing(host, thyme, chunk_rows, monkeypatch):
    import comfy.model_management

    chunk_rows(128)
    model = thyme.model("wan")
    patched, branch, writes = thyme.both(model), host.module("patches.blocks.sublayer").Sublayer, []
    expected = thyme.sample(patched)

    def interrupt_at_first_write(executor, *args, **kwargs):
        def write(*args, write=branch.write):
            writes.append(write(*args))
            comfy.model_management.interrupt_current_processing()

        with monkeypatch.context() as patch:
            patch.setattr(branch, "write", write)
            return executor(*args, **kwargs)

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        thyme.sample(thyme.wrapped(patched, interrupt_at_first_write))
    assert len(writes) == 1
    assert torch.equal(thyme.sample(model), thyme.stock("wan"))
    assert torch.equal(thyme.sample(patched), expected)


def test_five_runs_of_twenty_steps_give_the_same_bits_in_flat_memory(thyme):
    def live_bytes():
        gc.collect()
        if GPU:
            return torch.cuda.memory_allocated()
        return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)

    model = thyme.with_lora(thyme.both(thyme.model("h3")), models.lora(thyme.state("h3")))
    options = {"size": (64, 64, 5), "steps": 20}
    expected, sizes = thyme.sample(model, **options), []
    for _ in range(4):
        assert torch.equal(thyme.sample(model, **options), expected)
        sizes.append(live_bytes())
    assert max(sizes) <= sizes[0]
