"""Files that are safe against two processes and a torn write: each is renamed into place and carries its checksum."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

from ..notices import notice

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    return Path(os.environ.get("THYME_CACHE_DIR") or Path.home() / ".cache" / "thyme").expanduser()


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
        draft.replace(cache_dir() / name)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        notice(
            f"the kernel cache cannot be written ({error.strerror}), so kernels are compiled and measured at every "
            "start; set THYME_CACHE_DIR to a folder that you can write to"
        )


def remove(pattern: str) -> None:
    try:
        for path in cache_dir().glob(pattern):
            path.unlink(missing_ok=True)
    except OSError as error:
        notice(f"stored measurements cannot be removed ({error.strerror}); set THYME_CACHE_DIR to another folder")
