"""Takes the folders out of text that is meant for a bug report: they often hold a person's name."""

import os
import re
from pathlib import Path

_ROOT = r"(?<![\w.:/\\])(?:[A-Za-z]:|~)?[\\/]+(?=[^\s\\/])"
# A folder's name may hold spaces, but does not end in one: that is where the next path in a sentence starts.
_FOLDER = r"[^\\/:\n\"]*[^\\/:\s\"'(][\\/]+"
_FOLDERS = re.compile(f"{_ROOT}(?:{_FOLDER})*")


def without_folders(text: str) -> str:
    """Each absolute path keeps only its last part, which usually names the library at fault."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  # pathlib's raises where there is none
    if home.name:
        text = re.sub(rf"{re.escape(str(home))}(?!\w)", "~", text)
    return _FOLDERS.sub(".../", text)
