"""What can be told of the examples without a browser."""

import pytest

from harness import ROOT, examples

each_example = pytest.mark.parametrize("name", examples.NAMES)


def nodes_of(name, kind):
    return [node for node in examples.read(name)["nodes"] if node["type"] == kind]


def note_of(name):
    (note,) = nodes_of(name, "MarkdownNote")
    return note["widgets_values"][0]


@each_example
def test_each_file_that_a_node_names_can_be_downloaded_and_the_note_lists_it(name):
    assert examples.files_of(name)
    for node in examples.read(name)["nodes"]:
        named = {value for value in node.get("widgets_values", []) if str(value).endswith(".safetensors")}
        assert named == {file["name"] for file in node["properties"].get("models", [])}
    for file in examples.files_of(name):
        assert file["url"].endswith(f"/{file['name']}")
        assert f"models/{file['directory']}: [{file['name']}]({file['url']})" in note_of(name)


@each_example
def test_the_video_vae_reaches_its_users_and_the_report_only_through_thyme_vae(name):
    workflow = examples.read(name)
    kinds = {node["id"]: node["type"] for node in workflow["nodes"]}
    links = [(kinds[source], kinds[target]) for _, source, _, target, _, kind in workflow["links"] if kind == "VAE"]
    video = [(source, target) for source, target in links if "Audio" not in target]
    assert all("ThymeVaePatch" in link for link in video)
    assert (("ThymeVaePatch", "ThymeReport") in video) == bool(video and nodes_of(name, "ThymeReport"))


@each_example
def test_the_note_warns_of_sparse_attention_where_there_is_any(name):
    assert ("Sparse attention changes the picture" in note_of(name)) == bool(nodes_of(name, "ThymeSparsePatch"))


@each_example
def test_the_note_has_no_code_span_as_nodes_2_draws_those_blue_on_blue(name):
    assert "`" not in note_of(name)


@each_example
def test_it_has_a_small_thumbnail_and_a_row_in_the_manual(name):
    assert (examples.FOLDER / f"{name}.jpg").stat().st_size < 20_000
    assert f"| {name} |" in (ROOT / "docs" / "examples.md").read_text("utf-8")
