"""Runs programs within the time that is left."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class Unmeasured(Exception):
    """Why a row has no figure."""


@dataclass(frozen=True)
class Speed:
    """More is faster."""

    rate: float
    settings: str = ""
    # The most memory in use, or 0 if it is not known.
    peak_bytes: int = 0


@dataclass(frozen=True)
class Output:
    stdout: str
    stderr: str
    seconds: float

    def records(self) -> list[Any]:
        return [json.loads(line) for line in self.stdout.splitlines() if line.startswith("{")]


class Runner:
    def __init__(self, minutes: float, log: Path) -> None:
        self.deadline = time.monotonic() + 60 * minutes
        self.log = log
        log.write_text("")

    def left(self) -> float:
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise Unmeasured("out of time")
        return seconds

    def first_start(self, start: Callable[[Mapping[str, str]], Output]) -> float:
        """Starts a second, with the empty cache folder of a new user. Drivers keep compiled shaders there too."""
        with tempfile.TemporaryDirectory() as folder:
            return 1 / start({"XDG_CACHE_HOME": folder}).seconds

    def run(self, command: Sequence[object], variables: Mapping[str, str] | None = None) -> Output:
        words, name, start = [str(word) for word in command], Path(str(command[0])).name, time.perf_counter()
        environment = {**os.environ, **(variables or {})}
        try:
            done = subprocess.run(
                words,
                check=False,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=self.left(),
            )
        except subprocess.TimeoutExpired:
            raise Unmeasured("out of time") from None
        except OSError as error:
            raise Unmeasured(f"cannot start {name}: {error.strerror}") from None
        output = Output(done.stdout, done.stderr, time.perf_counter() - start)
        with self.log.open("a") as log:
            print(f"$ {' '.join(words)}  # {output.seconds:.1f} s\n{done.stdout}{done.stderr}", file=log)
        if done.returncode != 0:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise Unmeasured(f"{name} failed: {cause[:200]}")
        return output
