"""ComfyUI's real server, on the CPU and on loopback, with this checkout among its node packs."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .checkout import comfyui_path, copy_checkout

PACK_FOLDER = "Thyme-main"  # ComfyUI serves no web files from a folder whose name has a space
_READY = "To see the GUI go to"


@contextlib.contextmanager
def serve(base_directory: Path, *flags: str) -> Iterator[str]:
    """Gives the server's address. Its models, inputs, outputs and log are in `base_directory`."""
    copy_checkout(base_directory / "custom_nodes" / PACK_FOLDER)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"),
        *("--base-directory", str(base_directory), "--database-url", "sqlite:///:memory:", *flags),
    ]
    log = base_directory / "server.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=comfyui_path(), stdout=output, stderr=output) as server,
    ):
        try:
            while _READY not in log.read_text("utf-8", "replace"):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(0.2)
                    raise RuntimeError(f"ComfyUI did not start:\n{log.read_text('utf-8', 'replace')}")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
