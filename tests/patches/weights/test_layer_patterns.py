import pytest
from hypothesis import given
from hypothesis import strategies as st

PARTS = ("self_attn.q", "self_attn.o", "cross_attn.k", "cross_attn.k_img", "ffn.0", "ffn.2")
LAYERS = [f"blocks.{block}.{part}" for block in range(12) for part in PARTS] + ["vace_blocks.1.ffn.0", "head.head"]


@pytest.fixture(scope="module")
def match(host):
    return lambda text: host.module("patches.weights.layer_patterns").matching_layers(text, LAYERS, LAYERS)


def in_blocks(blocks, parts=PARTS):
    return {f"blocks.{block}.{part}" for block in blocks for part in parts}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", set()),
        (" ,\n\n, ", set()),
        ("blocks.1", in_blocks([1])),
        ("blocks.1.", in_blocks([1])),
        ("blocks.1.*", in_blocks([1])),
        ("blocks.1*", in_blocks([1, 10, 11])),
        ("blocks.0, blocks.11\r\nhead;", in_blocks([0, 11]) | {"head.head"}),
        ("blocks.[0,2].ffn, blocks.[4-5].ffn", in_blocks([0, 2, 4, 5], ["ffn.0", "ffn.2"])),
        ("cross_attn.k", in_blocks(range(12), ["cross_attn.k"])),
        ("*img*", in_blocks(range(12), ["cross_attn.k_img"])),
        ('"Blocks.3.FFN.2"', {"blocks.3.ffn.2"}),
        ("model.diffusion_model.blocks.3.ffn.2.weight", {"blocks.3.ffn.2"}),
    ],
)
def test_patterns_as_people_type_them(match, text, expected):
    assert match(text) == expected


@given(
    st.lists(
        st.tuples(
            st.sampled_from(LAYERS),
            st.sampled_from(["{}", " {} ", "'{}'", "diffusion_model.{}.weight", "\t{}."]),
            st.sampled_from([",", "\n", "\r\n", ", ", ",\n\n"]),
        )
    )
)
def test_full_names_select_just_themselves_however_they_are_written(match, entries):
    text = "".join(style.format(name) + separator for name, style, separator in entries)
    assert match(text) == {name for name, _, _ in entries}


@given(st.text(alphabet="blocks.01*?[]!-\\(, \n", max_size=20))
def test_any_text_gives_layers_or_our_error(match, text):
    try:
        outcome = match(text) <= set(LAYERS)
    except ValueError as error:
        outcome = "matches no layer" in str(error)
    assert outcome


@pytest.mark.parametrize("text", ["blocks.2", "blocks.0, atn", "ffn.0 ffn.2"])
def test_a_pattern_that_matches_nothing_is_an_error_that_shows_names(thyme, text):
    with pytest.raises(ValueError, match=r"matches no layer.*blocks\.0\.self_attn\.q.*blocks\.1\.ffn\.2"):
        thyme.linears(thyme.model("wan"), keep_exact=text)
