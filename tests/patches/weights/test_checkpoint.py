import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from harness import models
from harness.compare import relative_error

FP8 = {"format": "float8_e4m3fn"}


@pytest.fixture
def output(host, tmp_path):
    import folder_paths

    before = folder_paths.get_output_directory()
    (tmp_path / "output").mkdir()
    folder_paths.set_output_directory(str(tmp_path / "output"))
    yield tmp_path / "output"
    folder_paths.set_output_directory(before)


@pytest.fixture
def save(host, output):
    """A function that runs the node, and gives the one file that it made and the text that it showed."""

    @torch.inference_mode()
    def run(model, prefix="diffusion_models/int8"):
        before = files_in(output)
        result = host.nodes.NODE_CLASS_MAPPINGS["ThymeSaveCheckpoint"].execute(model, prefix)
        (path,) = files_in(output) - before
        return path, result.ui.value

    return run


@pytest.fixture
def put(host):
    return lambda state, metadata=None: load(
        host.base_directory / "models" / "diffusion_models" / host.put("diffusion_models", "source", state, metadata)
    )


@torch.inference_mode()
def load(path):
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(path))


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def scaled_fp8(state, style):
    """The checkpoint and its metadata, in one of the three ways that published files mark FP8 layers."""
    state, layers = dict(state), models.block_linears(state)
    for layer in layers:
        scale = state[f"{layer}.weight"].abs().max().float() / 448
        state[f"{layer}.weight"] = (state[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn)
        state[f"{layer}.{'scale_weight' if style == 'marker' else 'weight_scale'}"] = scale
        if style == "tensors":
            state[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(FP8).encode()), dtype=torch.uint8)
    if style == "marker":
        state["scaled_fp8"] = torch.zeros(1, dtype=torch.float8_e4m3fn)
    formats = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, FP8)})}
    return state, {"author": "someone"} | (formats if style == "metadata" else {})


@pytest.mark.parametrize("family", ["wan", "wan_5b", "h3"])
def test_the_file_samples_without_thyme_and_with_it_gives_the_bits_of_converting(thyme, put, save, family):
    source = put(models.cast(thyme.state(family), torch.bfloat16))
    saved = load(save(source)[0])
    assert 0 < relative_error(thyme.sample(saved), thyme.sample(source)) < 0.012
    assert torch.equal(thyme.sample(thyme.both(saved)), thyme.sample(thyme.both(source)))


def test_the_layout_is_the_published_one_and_the_rest_is_the_sources(thyme, put, save):
    state = models.cast(thyme.state("wan"), torch.bfloat16)
    metadata = {"license": "Apache-2.0", "title": 'é "李"', "config": json.dumps({"transformer": {"causal_ar": True}})}
    path, _ = save(put(state, metadata))
    saved, published = load_file(path), models.int8_convrot(state)
    assert {key: (value.dtype, value.shape) for key, value in saved.items()} == {
        key: (value.dtype, value.shape) for key, value in published.items()
    }
    assert all(torch.equal(saved[key], state[key]) for key in state if saved[key].dtype != torch.int8)
    assert metadata_of(path) == metadata
    assert type(load(path).model.diffusion_model).__name__ == "CausalWanModel"


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("style", ["marker", "metadata", "tensors"])
def test_an_fp8_source_loses_its_old_format_except_where_kept_exact(thyme, put, save, style, prefix):
    # Not float32, which stays mapped: on a CPU, a product's last bit depends on how the file aligns it.
    state, metadata = scaled_fp8(models.cast(thyme.state("wan"), torch.bfloat16), style)
    source = thyme.both(put({prefix + key: value for key, value in state.items()}, metadata), keep_exact="blocks.0.ffn")
    path, text = save(source)
    saved = load(path)
    formats = [block.ffn[0].quant_format for block in saved.model.diffusion_model.blocks]
    assert formats == ["float8_e4m3fn", "int8_tensorwise"]
    assert metadata_of(path) == {"author": "someone"}
    assert "18 block linears were converted to INT8, and 2 are" in text
    assert torch.equal(thyme.sample(thyme.both(saved, keep_exact="blocks.0.ffn")), thyme.sample(source))


@pytest.mark.parametrize("patched", [False, True])
def test_loras_are_left_out_even_while_loaded_and_the_node_says_so(thyme, save, patched):
    model = thyme.load("wan")
    bare, bare_text = save(model)
    with_lora = thyme.with_lora(thyme.both(model) if patched else model, models.lora(thyme.state("wan")))
    before = thyme.sample(with_lora)
    path, text = save(with_lora)
    assert path.read_bytes() == bare.read_bytes()
    assert "on 20 weights, are NOT in the file" in text
    assert "No LoRA" in bare_text
    assert torch.equal(thyme.sample(with_lora), before)


def test_no_converted_layer_outlives_the_next(host, thyme, save, monkeypatch):
    from torch.multiprocessing.reductions import StorageWeakRef

    convert, made, alive = host.module("patches.hosts.comfy.convert"), [], []
    converted = convert.quantized

    def watched(*args):
        alive.append(sum(not codes.expired() for codes in made))
        codes, scales = converted(*args)
        made.append(StorageWeakRef(codes.untyped_storage()))
        return codes, scales

    monkeypatch.setattr(convert, "quantized", watched)
    save(thyme.load("wan"))
    assert len(made) == 20
    assert max(alive) <= 1


def test_saving_again_makes_a_new_file(thyme, save):
    (first, text), (second, _) = save(thyme.model("wan")), save(thyme.model("wan"))
    assert (first.name, second.name) == ("int8_00001_.safetensors", "int8_00002_.safetensors")
    assert "Saved diffusion_models/int8_00001_.safetensors" in text


@pytest.mark.parametrize("prefix", ["../beside", "a/../../beside", "{outside}/beside", " "])
def test_a_prefix_outside_the_output_folder_or_empty_is_refused(thyme, save, tmp_path, prefix):
    with pytest.raises(Exception, match=r"outside the output folder|is empty"):
        save(thyme.model("wan"), prefix.format(outside=tmp_path))
    assert not files_in(tmp_path)


def test_a_write_that_fails_half_way_leaves_nothing(thyme, save, output):
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    model, limits = thyme.model("wan"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not files_in(output)


def test_an_interrupt_leaves_nothing(thyme, save, output, monkeypatch):
    import comfy.model_management
    import comfy.utils

    model, written = thyme.model("wan"), []

    def cancel(*_, **__):
        written.extend(files_in(output))
        comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        save(model)
    assert [path.suffix for path in written] == [".partial"]
    assert not files_in(output)


def test_a_model_with_nothing_to_convert_or_no_file_is_refused(thyme, save, output):
    import comfy.sd

    with pytest.raises(ValueError, match="ConvRot INT8 already"):
        save(thyme.load("wan", "int8"))
    with pytest.raises(ValueError, match="cannot find this model's file"):
        save(comfy.sd.load_diffusion_model_state_dict(dict(thyme.state("wan"))))
    assert not files_in(output)
