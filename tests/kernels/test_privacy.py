from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels.privacy import without_folders

NAMES = st.from_regex(r"[a-zé李][a-zé李 .'()-]{0,8}[a-z)]", fullmatch=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"cannot load C:\Users\Jane Doe\Comfy (new)\_qattn.pyd", "cannot load .../_qattn.pyd"),
        (r"No such file: 'D:\\Jane\\x.dll'", "No such file: '.../x.dll'"),
        (r"\\server\jane\x.dll is missing", ".../x.dll is missing"),
        ("/a/jane/b.so: no GLIBCXX (required by /a/jane/c.so)", ".../b.so: no GLIBCXX (required by .../c.so)"),
        (f"cannot write to {Path.home()}.", "cannot write to ~."),
    ],
)
def test_a_path_keeps_only_its_last_part(text, expected):
    assert without_folders(text) == expected


@pytest.mark.parametrize("text", ["see https://example.com/a/b", "Q and/or K", "1 / 2", "torch 2.11.0+cu130"])
def test_other_text_is_unchanged(text):
    assert without_folders(text) == text


@given(st.lists(NAMES, min_size=1, max_size=4), st.sampled_from([("/", "/"), ("C:\\", "\\"), ("c:/", "/")]))
def test_no_folder_survives(folders, style):
    root, separator = style
    assert without_folders(f"({root}{separator.join([*folders, 'x.so'])}) fails") == "(.../x.so) fails"
