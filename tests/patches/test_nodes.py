import asyncio

import pytest
import torch

from harness import ROOT
from harness.compare import relative_error

NODES = {
    "ThymeSagePatch": {"precision": ["fast", "accurate"], "memory": ["balanced", "lowest"], "error_budget": None},
    "ThymeConvRotPatch": {"keep_exact": None, "error_budget": None},
    "ThymeBackendSelector": {
        "attention": ["auto", "thyme", "sage", "kitchen", "exact", "reference"],
        "linear": ["auto", "thyme", "kitchen", "reference"],
        "measure_again": None,
    },
    "ThymeReport": {"passthrough": None, "vae": None},
    "ThymeSaveCheckpoint": {"filename_prefix": None},
}
SAMPLE_ERROR = 0.015


@pytest.mark.parametrize("node_id", NODES)
def test_a_node_has_its_public_inputs_and_explains_itself(host, node_id):
    schema = host.nodes.NODE_CLASS_MAPPINGS[node_id].define_schema()
    model, *others = schema.inputs
    assert (schema.category, model.id) == ("Thyme", "model")
    assert [(other.id, getattr(other, "options", None)) for other in others] == list(NODES[node_id].items())
    assert all(other.optional or other.default is not None for other in others)
    assert schema.search_aliases
    help_page = (ROOT / "web" / "docs" / f"{node_id}.md").read_text(encoding="utf-8")
    assert all(each.tooltip and f"**{each.id}**" in help_page for each in schema.inputs)


@pytest.mark.parametrize("node_id", ["ThymeSagePatch", "ThymeConvRotPatch", "ThymeBackendSelector"])
def test_a_patch_takes_either_kind_of_model_and_nothing_else(host, node_id):
    schema = host.nodes.NODE_CLASS_MAPPINGS[node_id].define_schema()
    template = schema.inputs[0].template
    assert template.as_dict()["allowed_types"] == "MODEL,WANVIDEOMODEL"
    assert schema.outputs[0].template is template
    with pytest.raises(TypeError, match="MODEL or a WANVIDEOMODEL, not a dict"):
        host.node(node_id, {"samples": None})


def test_an_api_workflow_with_comfyuis_model_validates(host):
    import execution

    nothing = {"nothing": torch.zeros(1)}
    checkpoint, lora = host.put("diffusion_models", "validated", nothing), host.put("loras", "validated", nothing)
    chain = {
        "ThymeBackendSelector": {"attention": "auto", "linear": "auto"},
        "ThymeConvRotPatch": {"keep_exact": ""},
        "ThymeSagePatch": {"precision": "fast", "memory": "balanced"},
        "LoraLoaderModelOnly": {"lora_name": lora, "strength_model": 1.0},
    }
    prompt = {"0": {"class_type": "UNETLoader", "inputs": {"unet_name": checkpoint, "weight_dtype": "default"}}}
    for index, (node_id, inputs) in enumerate(chain.items()):
        prompt[str(index + 1)] = {"class_type": node_id, "inputs": inputs | {"model": [str(index), 0]}}
    validated = {}
    asyncio.run(execution.validate_inputs("prompt", prompt, str(len(chain)), validated))
    assert {node: result[:2] for node, result in validated.items()} == {node: (True, []) for node in prompt}


@pytest.mark.parametrize("form", ["plain", "int8"])
@pytest.mark.parametrize("family", ["wan", "wan_i2v", "wan_5b", "h3"])
def test_both_patches_fuse_every_block_and_stay_close_to_stock(thyme, ran, family, form):
    stock = thyme.stock(family)
    result = thyme.sample(thyme.both(thyme.model(family) if form == "plain" else thyme.load(family, form)))
    assert ran == {"block": 2}
    assert 0 < relative_error(result, stock) < SAMPLE_ERROR


@pytest.mark.parametrize(("family", "unfused_linears"), [("wan", 16), ("h3", 4)])
def test_each_patch_alone_streams_its_own_half(thyme, ran, family, unfused_linears):
    model, stock = thyme.model(family), thyme.stock(family)
    assert 0 < relative_error(thyme.sample(thyme.attention(model)), stock) < SAMPLE_ERROR
    assert ran == {"attention": 2}
    assert 0 < relative_error(thyme.sample(thyme.linears(model)), stock) < SAMPLE_ERROR
    assert ran == {"mlp": 2, "linear": unfused_linears}


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_order_does_not_matter_and_twice_is_once(thyme, family):
    model = thyme.model(family)
    once = thyme.sample(thyme.both(model))
    assert torch.equal(thyme.sample(thyme.linears(thyme.attention(model))), once)
    assert torch.equal(thyme.sample(thyme.both(thyme.both(model))), once)


def test_the_selector_alone_changes_nothing(thyme):
    assert torch.equal(thyme.sample(thyme.select(thyme.model("wan"))), thyme.stock("wan"))


def test_default_inputs_sample_on_any_machine(host, thyme):
    model = host.node("ThymeSagePatch", host.node("ThymeConvRotPatch", thyme.model("h3")))
    assert 0 < relative_error(thyme.sample(model), thyme.stock("h3")) < SAMPLE_ERROR


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which Thyme's kernels cannot run")
@pytest.mark.parametrize("choice", [{"attention": "thyme"}, {"linear": "thyme"}])
def test_a_named_backend_that_cannot_run_is_an_error_with_cause_and_cure(host, thyme, choice):
    with pytest.raises(RuntimeError, match=r"needs an NVIDIA GPU.*Choose 'auto'"):
        host.node("ThymeBackendSelector", thyme.model("wan"), **choice)


@pytest.mark.parametrize(
    ("node_id", "name"),
    [("ThymeSagePatch", "precision"), ("ThymeSagePatch", "memory"), ("ThymeBackendSelector", "linear")],
)
def test_an_unknown_choice_is_named_at_once(host, thyme, node_id, name):
    with pytest.raises(ValueError, match="'fastest'"):
        host.node(node_id, thyme.model("wan"), **{name: "fastest"})
