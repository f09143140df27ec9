import json
import os
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from harness import models
from harness.compare import relative_error
from harness.template import Queue

FP8 = {"format": "float8_e4m3fn"}


@pytest.fixture
def output(host, tmp_path, monkeypatch):
    import folder_paths

    before = folder_paths.get_output_directory()
    (tmp_path / "output").mkdir()
    folder_paths.set_output_directory(str(tmp_path / "output"))
    folders, extensions = folder_paths.folder_names_and_paths["diffusion_models"]
    as_main_has_it = [*folders, str(tmp_path / "output" / "diffusion_models")], extensions
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", as_main_has_it)
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    monkeypatch.setattr(host.module("patches.weights.saved_files"), "_paths", [])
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
def put(host, tmp_path):
    def loaded(state, metadata=None):
        name = host.put("diffusion_models", f"source of {tmp_path.name}", state, metadata)
        return load(host.base_directory / "models" / "diffusion_models" / name)

    return loaded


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


@pytest.mark.parametrize(
    "prefix", ["../beside", "a/../../beside", "{outside}/beside", r"..\beside", r"D:\models\a", " "]
)
def test_a_prefix_outside_the_output_folder_or_empty_is_refused(thyme, save, tmp_path, prefix):
    with pytest.raises(Exception, match=r"outside the output folder|is empty"):
        save(thyme.model("wan"), prefix.format(outside=tmp_path))
    assert not files_in(tmp_path)


@pytest.mark.parametrize(
    ("prefixes", "listed"),
    [
        (
            ["my_wan", " my_wan ", '"my_wan"', "'my_wan'", "\u201cmy_wan\u201d", r"\my_wan", "my_wan.safetensors"],
            "my_wan",
        ),
        ([r"diffusion_models\my_wan", " Diffusion_Models / my_wan", '"diffusion_models/my_wan"\n'], "my_wan"),
        (["models/diffusion_models/my_wan", "/diffusion_models//my_wan", "{output}/diffusion_models/my_wan"], "my_wan"),
        (["vidéo/l'été 2.2", r"diffusion_models\vidéo\l'été 2.2", "./vidéo/l'été 2.2"], "vidéo/l'été 2.2"),
        (["diffusion_models/", "diffusion_models", "diffusion_models/int8_convrot"], "wan_high_noise_int8_convrot"),
        (["%date:yyyy-MM-dd%/a", "%year%-%month%-%day%/a"], "2031-02-03/a"),
        (["a_%date:yy.M.d hhmmss%"], "a_31.2.3 160506"),
    ],
    ids=["stray marks", "folder", "whole path", "subfolder", "default", "date", "time"],
)
def test_a_prefix_as_people_type_it_gives_a_name_that_the_loader_lists(host, output, monkeypatch, prefixes, listed):
    monkeypatch.setattr(time, "localtime", lambda *_: time.struct_time((2031, 2, 3, 16, 5, 6, 0, 34, 0)))
    for number, prefix in enumerate(prefixes, 1):
        names = host.module("patches.weights.save_name").free_names(
            prefix.format(output=output), Path("wan_high_noise.sft")
        )
        next(names).touch()
        host.nodes.folder_paths.filename_list_cache.clear()  # it goes by times, which are coarse
        offered = host.nodes.UNETLoader.INPUT_TYPES()["required"]["unet_name"][0]
        assert str(Path(f"{listed}_{number:05}_.safetensors")) in offered, prefix


ONLY_ON_WINDOWS = ["a:b", "what?", "%date:hh:mm%", "con/a", "a./b", "a|b"] * (os.name == "nt")


@pytest.mark.parametrize("prefix", ["a" * 250, f"{'é' * 300}/a", "a\0b", "a\nb", "taken/a", *ONLY_ON_WINDOWS], ids=len)
def test_a_name_that_the_disk_refuses_is_an_error_before_any_work(thyme, save, output, conversions, prefix):
    (output / "diffusion_models").mkdir()
    (taken := output / "diffusion_models" / "taken").touch()
    with pytest.raises(ValueError, match=r"the disk refuses.*Change filename_prefix"):
        save(thyme.model("wan"), prefix)
    assert (conversions, files_in(output)) == ([], {taken})


def test_two_experts_get_their_own_names_and_a_deleted_file_is_saved_again(host, thyme, output):
    prompt, queue = {}, Queue()
    for expert in ("high", "low"):
        loader = {
            "unet_name": host.put("diffusion_models", f"wan_{expert}", thyme.state("wan")),
            "weight_dtype": "default",
        }
        saving = {"model": [f"load {expert}", 0], "filename_prefix": "diffusion_models/int8_convrot"}
        prompt[f"load {expert}"] = {"class_type": "UNETLoader", "inputs": loader}
        prompt[expert] = {"class_type": "ThymeSaveCheckpoint", "inputs": saving}

    def run():
        shown = queue.run(json.loads(json.dumps(prompt)), ["high", "low"])
        assert all("Press R" in shown[expert]["text"][0] for expert in ("high", "low"))
        return [output / shown[expert]["text"][0].split()[1] for expert in ("high", "low")]

    files = run()
    assert [path.name for path in files] == [f"wan_{each}_int8_convrot_00001_.safetensors" for each in ("high", "low")]
    for deleted in ([], files[:1], [], files, []):
        for path in deleted:
            path.unlink()
        assert (run(), files_in(output)) == (files, set(files))


@pytest.mark.parametrize("keep_exact", [None, "blocks.0"])
def test_a_model_that_is_int8_already_gets_a_note_and_no_error(host, thyme, save, output, keep_exact):
    def wired(model):
        return model if keep_exact is None else thyme.linears(model, keep_exact=keep_exact)

    path, _ = save(wired(thyme.model("wan")))
    result = host.nodes.NODE_CLASS_MAPPINGS["ThymeSaveCheckpoint"].execute(wired(load(path)), "again")
    assert result.ui.value.startswith("Nothing to save: this model is ConvRot INT8 already")
    assert files_in(output) == {path}


@pytest.mark.parametrize("changed", ["head.head.weight", "blocks.1.ffn.2.bias", "blocks.0.self_attn.q.weight", None])
def test_a_source_that_was_replaced_is_never_mixed_in(thyme, put, save, output, changed):
    state = models.cast(thyme.state("wan"), torch.bfloat16)
    model = put(state)
    other = state | {changed: state[changed] * 1.01} if changed else models.wan(layers=1)
    save_file(other, model.cached_patcher_init[1][0] + ".new")
    Path(model.cached_patcher_init[1][0] + ".new").replace(model.cached_patcher_init[1][0])
    with pytest.raises(ValueError, match=f"no longer the model that is loaded: it.* {changed or ''}"):
        save(model)
    assert not files_in(output)


def test_a_source_that_changes_during_the_save_leaves_nothing(thyme, put, save, output, monkeypatch):
    import comfy.utils

    model = put(thyme.state("wan"))
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: os.utime(model.cached_patcher_init[1][0], (0, 0))
    )
    with pytest.raises(ValueError, match="changed during the save"):
        save(model)
    assert not files_in(output)


@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", "scaled"])
def test_a_source_that_the_host_has_cast_or_merged_a_lora_into_is_still_the_source(host, thyme, save, weight_dtype):
    state, lora = thyme.state("wan"), models.lora(thyme.state("wan"))
    lora["diffusion_model.head.head.diff"] = torch.ones_like(state["head.head.weight"])
    scaled = weight_dtype == "scaled"
    model = host.load(f"cast-{weight_dtype}", models.scaled_fp8(state) if scaled else state, weight_dtype)
    before, _ = save(model)
    thyme.sample(thyme.with_lora(model, lora))
    assert save(model)[0].read_bytes() == before.read_bytes()


def test_a_nan_in_the_source_is_saved_with_a_warning_that_names_its_keys(thyme, put, save):
    state = dict(thyme.state("wan"))
    for key, value in {"blocks.1.ffn.2.weight": torch.nan, "head.head.bias": torch.inf}.items():
        state[key] = state[key].clone().index_fill_(-1, torch.tensor(3), value)
    _, text = save(put(state))
    assert text.startswith("WARNING: the source has NaN or Inf in head.head.bias, blocks.1.ffn.2.weight, and so")
    assert "WARNING" not in save(thyme.model("wan"))[1]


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

    with pytest.raises(ValueError, match="keep_exact names them"):
        save(thyme.linears(thyme.model("wan"), keep_exact="blocks"))
    with pytest.raises(ValueError, match="cannot find this model's file"):
        save(comfy.sd.load_diffusion_model_state_dict(dict(thyme.state("wan"))))
    assert not files_in(output)
