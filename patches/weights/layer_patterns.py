"""`keep_exact`: patterns as people type them, or paste them from a checkpoint, a LoRA or a program."""

import fnmatch
import itertools
import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

_MOST_CHARACTERS, _LONGEST_PATTERN, _MOST_NAMES = 200_000, 1000, 2000
_EXAMPLES = 12
_MAIN_LISTS = ("blocks", "layers", "transformer_blocks")  # what a bare number means, beside a refiner's or VACE's

_OPEN, _CLOSE, _PLAIN = r"[\[{(]", r"[\]})]", r"[^\[\]{}()]"
_GROUP = f"{_OPEN}{_PLAIN}*{_CLOSE}"
_WHOLE_LIST = re.compile(rf"(?!\[[a-z]+\]$){_OPEN}((?:{_PLAIN}|{_GROUP})*){_CLOSE}")
_PATTERN = re.compile(rf"(?:{_GROUP}|[^\s,;|、])+")
_NUMBERS = r"\d+(?:-\d+)?"
_CHARACTER_CLASS = re.compile(r"\[(!?[a-z][a-z-]*|!\d(-\d)?|0\d+|\d{3,})\]")
_IN_A_BLOCK = re.compile(r"(.+?)\.(\d+)\.(.+)")
_AFFIXES = re.compile(
    r"^((model\.)?diffusion_model|transformer)\.|(\.lora_\w+)?\.(weight|bias|weight_scale|comfy_quant|alpha)$"
)
_SPELLINGS = {
    "[\"'`\u2018\u2019\u201c\u201d\u200b\ufeff]": "",
    r"(?m)^ ?[-*•] (?=\S)": "",
    r"(?<=\d) ?(?:[-~\u2010-\u2015\u2212]|\.{2,3}|to) ?(?=\d)": "-",
    r"\band\b|&": ",",
}


def matching_layers(text: str, layers: Sequence[str], examples: Sequence[str]) -> set[str]:
    """Those of `layers` that the text names. `examples` are the ones in the model's blocks, which can be quantised.

    A pattern matches whole parts of a dotted name, so blocks.1 is not blocks.10. It may hold *, ?, 25-29 and [0, 39].
    """
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"keep_exact has {len(text):,} characters, and may have {_MOST_CHARACTERS:,}.")
    matched = _Reader(layers, examples).read(text)
    if matched:
        logging.getLogger("thyme").info("Thyme: keep_exact keeps %s", describe(matched, examples))
    return matched


def describe(kept: Collection[str], in_blocks: Sequence[str]) -> str:
    """Such as "blocks 0-2, 39; ffn.0 in blocks 7"."""
    blocks: defaultdict[tuple[str, int], list[re.Match[str]]] = defaultdict(list)
    for layer in filter(None, map(_IN_A_BLOCK.fullmatch, in_blocks)):
        blocks[layer[1], int(layer[2])].append(layer)
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    for (name, number), own in blocks.items():
        if parts := [layer[3] for layer in own if layer[0] in kept]:
            numbers[name if len(parts) == len(own) else f"{', '.join(parts)} in {name}"].append(number)
    told = "; ".join(f"{what} {_as_ranges(found)}" for what, found in numbers.items())
    return told or "only layers that are never quantised"


def _as_ranges(numbers: list[int]) -> str:
    runs = [[*run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])]
    return ", ".join(f"{run[0][1]}" + f"-{run[-1][1]}" * (len(run) > 1) for run in runs)


class _Reader:
    """Spells each pattern out into globs, one for each of its numbers."""

    def __init__(self, layers: Sequence[str], examples: Sequence[str]) -> None:
        self.names, self.examples = {f".{name.lower()}.": name for name in layers}, examples
        self.lists = list(dict.fromkeys(each[1].lower() for each in map(_IN_A_BLOCK.fullmatch, examples) if each))
        self.largest = max(map(int, re.findall(r"\d+", " ".join(layers))), default=0)
        self.found: dict[str, list[str]] = {}  # by glob
        self.last = ""  # the latest glob, whose list of blocks a bare number continues

    def read(self, text: str) -> set[str]:
        text, end, matched, seen = self._tidied(text), 0, set[str](), dict[tuple[str, str, bool], str]()
        for pattern in _PATTERN.finditer(text):
            typed, before = pattern[0].strip("."), self.last
            if not typed:
                continue
            spaced = bool(before) and text[end : pattern.start()] == " "
            if (key := (typed, before, spaced)) not in seen:
                for alternative in self._spelled_out(typed):
                    if spaced and self._find(f"{before}.{alternative[0]}"):
                        raise _ambiguous(f"{before} {typed}", f"{before}.{typed}", f"{before}, {typed}")
                    globs = [self._in_its_list(glob, before) for glob in alternative]
                    matched.update(self._require(typed if len(globs) > 1 else globs[0], globs))
                    seen[key] = globs[0]
            self.last, end = seen[key], pattern.end()
        return matched

    def _tidied(self, text: str) -> str:
        text = re.sub(r"[^\S\n]+", " ", unicodedata.normalize("NFKC", text).lower().replace("\r", "\n"))
        text = text.strip("\ufeff \n")
        text = whole[1] if (whole := _WHOLE_LIST.fullmatch(text)) else text
        for spelling, plain in _SPELLINGS.items():
            text = re.sub(spelling, plain, text)
        for name in self.lists:  # block 3, blocks[3], blocks_3, blocks: 3
            text = re.sub(rf"\b{re.escape(name.removesuffix('s'))}s?[ _:=#.]{{0,3}}(?=\d|{_OPEN})", f"{name}.", text)
        return text

    def _spelled_out(self, typed: str) -> Iterator[list[str]]:
        """For each choice among its brackets, the globs of which one at least must match."""
        if len(typed) > _LONGEST_PATTERN:
            self._require(typed, [])
        pieces = re.split(f"({_GROUP}|{_NUMBERS})", typed)
        choices = [self._choices(piece, "".join(pieces[:at])) for at, piece in enumerate(pieces)]
        _check_count(math.prod(sum(map(len, each)) for each in choices))
        for choice in itertools.product(*choices):
            yield [_AFFIXES.sub("", "".join(parts)).strip(".") for parts in itertools.product(*choice)]

    def _choices(self, piece: str, ahead: str) -> list[list[str]]:
        digits_in_a_word = re.fullmatch(r"\[\d+\]", piece) and ahead[-1:] not in ("", ".")  # fc[12]
        if digits_in_a_word or _CHARACTER_CLASS.fullmatch(piece) or not re.fullmatch(_GROUP, piece):
            return [self._counted(piece)]
        return [self._counted(item) for item in _PATTERN.findall(piece[1:-1]) or [piece]]

    def _counted(self, item: str) -> list[str]:
        if not re.fullmatch(_NUMBERS, item):
            return [item]
        ends = sorted(map(int, item.split("-")))
        return [str(number) for number in range(ends[0], max(ends[0], min(ends[-1], self.largest)) + 1)]

    def _in_its_list(self, glob: str, before: str) -> str:
        """A pattern that starts with a number means a block, and never the 0 of ffn.0."""
        if not re.match(r"\[?\d", glob):
            return glob
        named = [name for name in self.lists if before.startswith(f"{name}.")]
        lists = named or [name for name in self.lists if name in _MAIN_LISTS] or self.lists
        if len(lists) > 1:
            raise _ambiguous(glob, *(f"{name}.{glob}" for name in lists))
        meant = ".".join([*lists, glob])
        stem, _, number = before.rpartition(".")
        if number.isdigit() and "." not in glob and stem not in lists and self._find(f"{stem}.{glob}"):
            raise _ambiguous(f"{before}, {glob}", f"{stem}.{glob}", meant)
        if number.isdigit() and "." in glob and stem in lists:
            raise _ambiguous(f"{before}, {glob}", f"{stem}.[{number}, {glob.replace('.', '].', 1)}", meant)
        return meant

    def _find(self, glob: str) -> list[str]:
        if glob not in self.found:
            _check_count(len(self.found) // 2)  # those that were tried for an ambiguity are there too
            anchored = glob.partition(".")[0] in self.lists  # blocks.0 is not token_refiner.blocks.0
            if any(wildcard in glob for wildcard in "*?["):
                keys = fnmatch.filter(self.names, f"{'' if anchored else '*'}.{glob}.*")
            else:
                keys = [key for key in self.names if (key.startswith(f".{glob}.") if anchored else f".{glob}." in key)]
            self.found[glob] = [self.names[key] for key in keys]
        return self.found[glob]

    def _require(self, typed: str, globs: list[str]) -> list[str]:
        if found := [name for glob in globs for name in self._find(glob)]:
            return found
        raise ValueError(
            f"keep_exact: {typed[:80]!r} matches no layer. A pattern is one or more whole parts of a name, and may "
            f"hold *, ? and numbers such as 0-3. This model's layers run from {', '.join(self.examples[:_EXAMPLES])} "
            f"to {self.examples[-1]}."
        )


def _check_count(names: int) -> None:
    if names > _MOST_NAMES:
        raise ValueError(f"keep_exact spells out more than {_MOST_NAMES} names. Use * for a part that can be anything.")


def _ambiguous(typed: str, *meanings: str) -> ValueError:
    return ValueError(
        f"keep_exact: {typed!r} can be read in more than one way. Write {' or '.join(map(repr, meanings))}."
    )
