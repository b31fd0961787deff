"""shadelm on one device, through each of its interfaces."""

import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from .process import Runner, Speed, Unmeasured

HERE = Path(__file__).parent
# Greedy answers from random weights repeat themselves, and the engine would then draft several tokens a step.
SAMPLING = ["-t", 0.8, "-p", 0.9]


@cache
def gguf(runner: Runner, build: Path, folder: Path, shape: str, weights: str) -> Path:
    """The file that both programs read."""
    path = folder / f"{shape}-{weights}.gguf"
    runner.run([build / "shadelm", "convert", f"shape:{shape}", path, "--weights", weights])
    return path


def median_of_three(measure: Callable[[], float]) -> Speed:
    """After a run to warm up, as in `bench`."""
    return Speed(statistics.median([measure() for _ in range(4)][1:]))


@dataclass(frozen=True)
class Shadelm:
    runner: Runner
    build: Path
    folder: Path
    device: str

    def file(self, shape: str, weights: str) -> Path:
        return gguf(self.runner, self.build, self.folder, shape, weights)

    def command(self, *words: object) -> list[str]:
        return [str(word) for word in [self.build / "shadelm", *words, "--device", self.device, "--json"]]

    def record(self, *words: object) -> Any:
        return self.runner.run(self.command(*words)).records()[-1]

    def bench(self, model: object, *flags: object) -> Speed:
        record = self.record("bench", model, *flags)
        return Speed(record["tok_s"], peak_bytes=record["peak_bytes"])

    def step_bytes(self, model: Path) -> int:
        """The weights that decoding reads for each token."""
        record = self.record("bench", model, "--prefill", 0, "--decode", 1, "--repeat", 1)
        return round(1e9 * float(record["gb_s"] / record["tok_s"]))

    def start(self, model: Path, first: bool) -> Speed:
        """Starts a second, each up to its first token."""
        start = partial(self.runner.run, self.command("run", model, "--ids", 1, "-n", 1, "-t", 0))
        return Speed(self.runner.first_start(start)) if first else median_of_three(lambda: 1 / start().seconds)

    def run(self, model: str, tokens: int) -> Speed:
        flags = ["--weights", "q8", "--ids", 1, "-n", tokens + 1, *SAMPLING, "--ignore-eos"]
        return median_of_three(lambda: self.record("run", model, *flags)["decode_tok_s"])

    def rust(self, model: str, tokens: int) -> Speed:
        return self.library([self.build / "examples" / "decode_speed"], model, tokens)

    def c(self, model: str, tokens: int) -> Speed:
        return self.library([sys.executable, HERE / "c_speed.py", self.build / "libshadelm.so"], model, tokens)

    def library(self, program: list[object], model: str, tokens: int) -> Speed:
        rates = iter(self.runner.run([*program, model, self.device, tokens]).stdout.split())
        return median_of_three(lambda: float(next(rates)))

    def serve(self, model: str, tokens: int) -> Speed:
        """Streams an answer of one token and a longer one. Their difference is the decoding."""
        command = self.command("serve", model, "--weights", "q8", "--port", 0, "--name", "model")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                line = server.stdout.readline() if server.stdout else ""
                if not line:
                    raise Unmeasured("the server did not start")
                port = json.loads(line)["port"]
                return median_of_three(lambda: tokens / (self.answer(port, tokens + 1) - self.answer(port, 1)))
            finally:
                server.kill()

    def answer(self, port: int, tokens: int) -> float:
        body = {
            "model": "model",
            "prompt": "a",
            "max_tokens": tokens,
            "temperature": 0.8,
            "top_p": 0.9,
            "ignore_eos": True,
            "stream": True,
        }
        connection, start = http.client.HTTPConnection("127.0.0.1", port, timeout=self.runner.left()), time.perf_counter()
        try:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            answer = connection.getresponse().read()
        except (OSError, http.client.HTTPException) as error:
            raise Unmeasured(f"the server failed: {error}") from None
        finally:
            connection.close()
        if b'"length"' not in answer:
            raise Unmeasured(f"the server did not finish its answer: {answer[-200:]!r}")
        return time.perf_counter() - start
