"""`filename_prefix` as people type it, made into a name that the disk takes and Load Diffusion Model lists."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import folder_paths

FOLDER = "diffusion_models"  # the one folder under the output that the loader reads
DEFAULT = "int8_convrot"

_QUOTED = re.compile("['`\u2018](.*)['`\u2019]")
_DATE_FIELDS = {"yyyy": "%Y", "yy": "%y", "M": "%m", "d": "%d", "h": "%H", "m": "%M", "s": "%S"}
_NOT_ON_WINDOWS = re.compile(r"(?i)[<>:|?*]|(^|/)(con|prn|aux|nul|com\d|lpt\d)(?=[./])|\.(?=/)")


def free_names(filename_prefix: str, source: Path) -> Iterator[Path]:
    """Numbered paths in one folder. The disk has accepted the first."""
    output = folder_paths.get_output_directory()
    prefix = _plain_prefix(filename_prefix, source.stem, Path(output))
    try:
        folder, stem, first, *_ = folder_paths.get_save_image_path(prefix, output)
        names = (Path(folder, f"{stem}_{number:05}_.safetensors") for number in itertools.count(first))
        trial = next(name for name in names if not name.exists())
        trial.touch(exist_ok=False)
        trial.unlink()
    except OSError as error:
        raise ValueError(
            f"Nothing was saved, as the disk refuses the name {prefix[:80]!r} ({error.strerror}). "
            "Change filename_prefix."
        ) from error
    return itertools.chain([trial], names)


def _plain_prefix(typed: str, source: str, output: Path) -> str:
    text = _unquoted(re.sub('["\u201c\u201d\u200b\ufeff]', "", typed)).replace("\\", "/")
    if not text:
        raise ValueError(f"filename_prefix is empty. Give a name, or {DEFAULT} to name it after its source.")
    text = re.sub(r"%date:([^%]*)%", lambda found: _date(found[1]), text)
    if Path(text).is_relative_to(output):
        text = text[len(output.as_posix()) :].lstrip("/")
    *folders, name = map(_unquoted, text.split("/"))
    folders = [folder for folder in folders if folder not in ("", ".")]
    ours = [at for at, folder in enumerate([*folders, name]) if folder.lower() == FOLDER]
    if ".." in (*folders, name) or PureWindowsPath(text).is_absolute() or (text[:1] == "/" and folders and ours != [0]):
        raise ValueError(f"{typed[:80]!r} is outside the output folder. Give filename_prefix a name, such as my_model.")
    name = re.sub(r"(?i)\.safetensors$", "", name)
    if name.lower() in ("", ".", FOLDER, DEFAULT):
        name = f"{source}_{DEFAULT}"
    prefix = "/".join([FOLDER, *folders[ours[-1] + 1 if ours else 0 :], name])
    # Windows would take some of these without a word: what follows a colon becomes a hidden stream of the file.
    if refused := re.search(r"[\x00-\x1f]", prefix) or (os.name == "nt" and _NOT_ON_WINDOWS.search(prefix)):
        raise ValueError(f"Nothing was saved, as the disk refuses {refused[0]!r} in a name. Change filename_prefix.")
    return prefix


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text.strip())
    return (quoted[1] if quoted else text).strip()


def _date(pattern: str) -> str:
    """As the frontend has it for the host's save nodes. A prompt that is sent through the API never meets that."""
    now = time.localtime()

    def field(found: re.Match[str]) -> str:
        return str(int(time.strftime(_DATE_FIELDS[found[1] or found[0]], now))).zfill(len(found[0]))

    return re.sub(r"yyyy|yy|([Mdhms])\1?", field, pattern)
