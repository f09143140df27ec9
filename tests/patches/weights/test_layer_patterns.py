import logging
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

PARTS = ("self_attn.q", "self_attn.o", "cross_attn.k", "cross_attn.k_img", "ffn.0", "ffn.2", "mlp.fc1", "mlp.fc2")
FFN = ["ffn.0", "ffn.2"]


def in_blocks(blocks, parts=PARTS, name="blocks"):
    return {f"{name}.{block}.{part}" for block in blocks for part in parts}


IN_BLOCKS = [f"blocks.{block}.{part}" for block in range(40) for part in PARTS] + ["vace_blocks.1.ffn.0"]
LAYERS = [*IN_BLOCKS, "head.head", "text_embedding.0", "text_embedding.2", "token_refiner.blocks.0.mlp.fc0"]


@pytest.fixture(scope="module")
def match(host):
    matching_layers = host.module("patches.weights.layer_patterns").matching_layers
    return lambda text, layers=None: matching_layers(text, layers or LAYERS, layers or IN_BLOCKS)


@pytest.mark.parametrize(
    ("texts", "blocks"),
    [
        (["", " ,\n\n, ", "[]", "\ufeff"], []),
        (["blocks.1", "blocks.1.", "blocks.1.*", "1", "Block 1", "blocks[1]", "blocks_1", "blocks.01", "\ufeff1"], [1]),
        (["blocks.1*"], [1, *range(10, 20)]),
        (["blocks.[25-29]", "blocks.25-29", "25-29", "blocks 25 - 29", "blocks.29–25", "25 to 29"], range(25, 30)),
        (["blocks.{25..29}", "blocks.2[5-9]", "blocks.[25-29].*", "blocks.[25-29]*", "25~29"], range(25, 30)),
        (["blocks.[0, 39]", "0, 39", "0 39", "[0, 39]", '["blocks.0", "blocks.39"]', "blocks.{0,39}"], [0, 39]),
        (["('blocks.0', 'blocks.39',)", '[\r\n  "blocks.0",\r\n  "blocks.39"\r\n]', "[blocks.0, blocks.39]"], [0, 39]),
        (["blocks: 0 and 39", "- blocks.0\n- blocks.39", "blocks.(0|39)", "0\uff0c\uff13\uff19"], [0, 39]),
        (["\u201cblocks.0\u201d\tblocks.39", "blocks.0;\u00a039", "blocks.[0], blocks.[39]"], [0, 39]),
        (["blocks.0, 1, 2", "blocks.0 blocks.1 blocks.2", "blocks.[0-2]", "blocks.[012]", "0,1,2"], [0, 1, 2]),
        (["blocks.[0-2, 38-39]", "0-2, 38-99", '["blocks.[0-2]", "blocks.3[89]"]'], [0, 1, 2, 38, 39]),
        (["blocks.3?", "blocks.[3-4][0-9]", "3?"], range(30, 40)),
    ],
    ids=lambda value: ascii(value[0]) if value and isinstance(value[0], str) else "",
)
def test_numbers_are_blocks_and_no_other_layer(match, texts, blocks):
    assert {text: match(text) for text in texts} == dict.fromkeys(texts, in_blocks(blocks))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("blocks.0, blocks.11\r\nhead;", in_blocks([0, 11]) | {"head.head"}),
        ("blocks.[0,2].ffn, blocks.[14-15].ffn", in_blocks([0, 2, 14, 15], FFN)),
        ("0-1.ffn", in_blocks([0, 1], FFN)),
        ("blocks.0.ffn, 3", in_blocks([0], FFN) | in_blocks([3])),
        ("blocks.3.self_attn.[qo] blocks.3.mlp.fc[12]", in_blocks([3], [*PARTS[:2], *PARTS[-2:]])),
        ("blocks.3.{ffn, self_attn.q}", in_blocks([3], [*FFN, "self_attn.q"])),
        ("cross_attn.k", in_blocks(range(40), ["cross_attn.k"])),
        ("*img*", in_blocks(range(40), ["cross_attn.k_img"])),
        ('"Blocks.3.FFN.2"', {"blocks.3.ffn.2"}),
        ("model.diffusion_model.blocks.3.ffn.2.weight", {"blocks.3.ffn.2"}),
        ("diffusion_model.blocks.3.ffn.2.lora_down.weight", {"blocks.3.ffn.2"}),
    ],
)
def test_patterns_as_people_type_them(match, text, expected):
    assert match(text) == expected


def model_of(parts, **lists):
    return [f"{name}.{block}.{part}" for name, count in lists.items() for block in range(count) for part in parts]


def test_other_models_lists_of_blocks(match):
    parts = ["attn.to_q", "attn.to_out.0", "img_mlp.net.2"]
    qwen, flux = model_of(parts, transformer_blocks=60), model_of(parts, double_blocks=19, single_blocks=38)
    assert match("0, 2, 57-59", qwen) == in_blocks([0, 2, 57, 58, 59], parts, "transformer_blocks")
    assert match("2", model_of(parts, noise_refiner=3, layers=30)) == in_blocks([2], parts, "layers")
    expected = in_blocks([0, 2], parts, "double_blocks") | in_blocks([10, 30, 31], parts, "single_blocks")
    assert match("double_blocks.0, 2, single_blocks 10, 30-31", flux) == expected
    with pytest.raises(ValueError, match=r"Write 'double_blocks\.3' or 'single_blocks\.3'"):
        match("3", flux)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("blocks.0 ffn", r"Write 'blocks\.0\.ffn' or 'blocks\.0, ffn'"),
        ("blocks.5.ffn.0, 2", r"Write 'blocks\.5\.ffn\.2' or 'blocks\.2'"),
        ("blocks.0, 1.ffn", r"Write 'blocks\.\[0, 1\]\.ffn' or 'blocks\.1\.ffn'"),
        ("blocks.[1, 40]", r"'blocks\.40' matches no layer"),
        *((text, "matches no layer") for text in ("40-45", "blocks.[]", "blocks.[25:29]", "blocks.[!25]", "-1")),
        *((text, "matches no layer") for text in ("blocks.0 - blocks.3", "blocks.[0, 39", "all but blocks.3")),
    ],
)
def test_what_is_unclear_is_refused(match, text, cause):
    with pytest.raises(ValueError, match=cause):
        match(text)


def test_the_log_says_which_blocks_were_kept(match, caplog):
    with caplog.at_level(logging.INFO, "thyme"):
        for text in ("", "25-29, 39, blocks.[3, 5].ffn", "head"):
            match(text)
    assert caplog.messages == [
        "Thyme: keep_exact keeps ffn.0, ffn.2 in blocks 3, 5; blocks 25-29, 39",
        "Thyme: keep_exact keeps only layers that are never quantised",
    ]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(LAYERS),
            st.sampled_from(["{}", " {} ", "'{}'", "diffusion_model.{}.weight", "\t{}."]),
            st.sampled_from([",", "\n", "\r\n", ", ", ",\n\n", " "]),
        )
    )
)
def test_full_names_select_just_themselves_however_they_are_written(match, entries):
    text = "".join(style.format(name) + separator for name, style, separator in entries)
    assert match(text) == {name for name, _, _ in entries}


@given(
    st.lists(st.tuples(st.integers(0, 39), st.integers(0, 39)).map(sorted), min_size=1),
    st.sampled_from(["{}", "blocks.{}", "blocks.[{}]", "[{}]", "blocks {}"]),
    st.sampled_from([",", ", ", " ", "\n"]),
)
def test_any_list_of_numbers_and_ranges_keeps_those_blocks(match, ranges, style, separator):
    text = style.format(separator.join(f"{low}" if low == high else f"{low}-{high}" for low, high in ranges))
    assert match(text) == in_blocks(block for low, high in ranges for block in range(low, high + 1))


@given(st.sampled_from(IN_BLOCKS), st.sets(st.integers(7, 25), max_size=4), st.sampled_from("*?"))
def test_wildcards_are_the_shells(match, name, places, wildcard):
    glob = "".join(wildcard if at in places and not letter.isdigit() else letter for at, letter in enumerate(name))
    assert match(glob) == {layer for layer in LAYERS if fnmatchcase(f".{layer}.", f".{glob}.*")}


@given(st.text(alphabet="blocks.01*?[]{}!-\\(), \n", max_size=20))
def test_any_text_gives_layers_or_our_error(match, text):
    try:
        outcome = match(text) <= set(LAYERS)
    except ValueError as error:
        outcome = str(error).startswith("keep_exact")
    assert outcome


@pytest.mark.parametrize("unit", ["blocks.0, ", "0 1 ", ",", " ", "[", "[0,1]", "*", "*s", "9", "0-", "\n", "(a"])
def test_100_000_characters_take_few_searches_and_any_error_is_short(host, match, monkeypatch, unit):
    reader, searches = host.module("patches.weights.layer_patterns")._Reader, []
    monkeypatch.setattr(reader, "_find", lambda *args, find=reader._find: searches.append(args) or find(*args))
    try:
        outcome = match(unit * (100_000 // len(unit))) <= in_blocks([0, 1])
    except ValueError as error:
        outcome = str(error).startswith("keep_exact") and len(str(error)) < 1000
    assert outcome
    assert len(searches) < 20


@pytest.mark.parametrize(("text", "limit"), [("0," * 100_001, "200,000"), ("0-39.0-39.0-39", "2000 names")], ids="ab")
def test_a_limit_is_named(match, text, limit):
    with pytest.raises(ValueError, match=limit):
        match(text)


@pytest.mark.parametrize("text", ["blocks.2", "blocks.0, atn", "ffn.0 ffn.1"])
def test_a_pattern_that_matches_nothing_is_an_error_that_shows_names(thyme, text):
    with pytest.raises(ValueError, match=r"matches no layer.*blocks\.0\.self_attn\.q.*blocks\.1\.ffn\.2"):
        thyme.linears(thyme.model("wan"), keep_exact=text)
