"""Starts `shadelm serve` for a script."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def serving(binary: str, arguments: list[str], key: str) -> Iterator[str]:
    """Gives the server's URL, and in the end expects SIGTERM to stop it cleanly."""
    command = [binary, "serve", "--port", "0", "--json", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"SHADELM_API_KEY": key}) as server:
        try:
            assert server.stdout
            yield json.loads(server.stdout.readline())["url"]
            server.terminate()
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()
