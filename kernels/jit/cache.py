"""Files that are safe against two processes and a torn write: each is renamed into place and carries its checksum."""

import hashlib
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

from ..notices import notice

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    typed = os.environ.get("THYME_CACHE_DIR", "").strip().strip("\"'")  # cmd's `set` keeps quotes and spaces
    if typed and (chosen := _expanded(typed)):
        return chosen
    usual = _expanded("~/.cache/thyme") or Path(__file__).parents[2] / ".cache"  # a service may have no home
    if typed:
        notice(f"THYME_CACHE_DIR names a user or a variable that does not exist, so the kernel cache is {usual}")
    return usual


def _expanded(text: str) -> Path | None:
    """None if a name in it is unknown, unless a folder is really called so."""
    path = Path(os.path.expanduser(os.path.expandvars(text)))  # noqa: PTH111  # pathlib's raises
    return None if re.search(r"^~|\$\{?\w|%\w+%", str(path)) and not path.is_dir() else path


def read(name: str) -> bytes | None:
    """The stored bytes, or None if they are missing or damaged."""
    try:
        stored = (cache_dir() / name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(name: str, content: bytes) -> None:
    draft = cache_dir() / f"{name}.{uuid.uuid4().hex}.tmp"
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        _put_in_place(draft, cache_dir() / name)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        notice(
            f"the kernel cache cannot be written ({error.strerror}), so kernels are compiled and measured at every "
            "start; set THYME_CACHE_DIR to a folder that you can write to"
        )


def _put_in_place(draft: Path, path: Path) -> None:
    try:
        draft.replace(path)
    except PermissionError:
        if os.name != "nt":
            raise
        draft.unlink()  # Windows replaces no file that is open: another process has just made this one, which will do


def remove(pattern: str) -> None:
    try:
        for path in cache_dir().glob(pattern):
            path.unlink(missing_ok=True)
    except OSError as error:
        notice(f"stored measurements cannot be removed ({error.strerror}); set THYME_CACHE_DIR to another folder")
