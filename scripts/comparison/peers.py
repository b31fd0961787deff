"""llama.cpp and PyTorch, each with the best of its settings."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from .process import Output, Runner, Speed, Unmeasured

# What a setting adds to llama.cpp's flags, and the libraries that it loads first.
Choice = tuple[list[str], list[Path]]


def fastest(groups: Sequence[Mapping[str, Choice]], measure: Callable[[Choice], float]) -> Speed:
    """Starts from each group's first choice, and varies one group at a time. A choice that fails is passed over."""
    rates: dict[tuple[str, ...], float] = {}
    best, failure = tuple(next(iter(group)) for group in groups), Unmeasured()
    for index, group in enumerate(groups):
        for names in [(*best[:index], name, *best[index + 1 :]) for name in group]:
            if names in rates:
                continue
            choices = [each[name] for each, name in zip(groups, names, strict=True)]
            joined = [flag for flags, _ in choices for flag in flags], [path for _, first in choices for path in first]
            try:
                rates[names] = measure(joined)
            except Unmeasured as error:
                rates[names], failure = 0, error
            best = max(best, names, key=rates.__getitem__)
    if not rates[best]:
        raise failure
    return Speed(rates[best], ", ".join(best))


@dataclass(frozen=True)
class Llama:
    runner: Runner
    folder: Path
    native: Path
    # As `shadelm devices` names it; none for the CPU.
    gpu: str | None
    software: bool = False

    def run(
        self, program: str, model: Path, flags: Sequence[object], choice: Choice, more: Mapping[str, str] | None = None
    ) -> Output:
        where = ["-dev", vulkan_device(self), "-ngl", 99] if self.gpu else ["-dev", "none", "-ngl", 0]
        first = choice[1] if self.gpu else [self.native / "libggml-cpu.so", *choice[1]]
        variables = {**self.variables(), **(more or {}), "LD_PRELOAD": " ".join(map(str, first))}
        output = self.runner.run([self.folder / program, "-m", model, *where, *flags, *choice[0]], variables)
        if "LD_PRELOAD" in output.stderr:
            raise Unmeasured("llama.cpp has no CPU library for this processor")
        return output

    def quantized(self, model: Path, weights: str) -> Path:
        """llama.cpp gets the K-quants as it writes them. The weights are random, so a second rounding does no harm."""
        path = model.with_stem(f"{model.stem}-{weights}")
        if not path.exists():
            partial = path.with_suffix(".part")
            self.runner.run([self.folder / "llama-quantize", "--allow-requantize", model, partial, weights])
            partial.rename(path)
        return path

    def variables(self) -> dict[str, str]:
        """llama.cpp hides a software adapter unless it is named."""
        return {"GGML_VK_VISIBLE_DEVICES": "0"} if self.software else {}

    def groups(self, prefill: bool = False) -> list[Mapping[str, Choice]]:
        groups: list[Mapping[str, Choice]] = [{"flash attention": (["-fa", "1"], []), "no flash attention": (["-fa", "0"], [])}]
        if not self.gpu:
            cores = len(os.sched_getaffinity(0))
            groups.append({f"{count} threads": (["-t", str(count)], []) for count in [cores, *[cores // 2] * (cores >= 4)]})
        if not self.gpu and prefill:
            groups.append({"no BLAS": ([], [self.native / "no-blas.so"]), "MKL": ([], [])})
        return groups

    def best(self, groups: Sequence[Mapping[str, Choice]], measure: Callable[[Choice], float]) -> Speed:
        speed = fastest(groups, measure)
        # Time may have run out before the best settings had their turn.
        self.runner.left()
        return speed

    def bench(self, model: Path, prefill: int = 0, decode: int = 0, depth: int = 0) -> Speed:
        if not self.gpu:
            check_vectors(self, model)
        # The best repetition counts, so the first serves as the warm-up.
        flags = ["-p", prefill, "-n", decode, "-d", depth, "-r", 6 if self.gpu else 2, "--no-warmup", "-o", "jsonl"]
        return self.best(
            self.groups(prefill > 0), lambda choice: max(self.run("llama-bench", model, flags, choice).records()[0]["samples_ts"])
        )

    def batch(self, model: Path, batch: int, depth: int, decode: int) -> Speed:
        context = batch * max(256, 2 * (depth + decode))
        flags = ["-c", context, "-npp", depth, "-ntg", decode, "-npl", f"{batch},{batch},{batch}", "--output-format", "jsonl"]

        def measure(choice: Choice) -> float:
            return float(max(line["speed_tg"] for line in self.run("llama-batched-bench", model, flags, choice).records()))

        return self.best([*self.groups(), {"a cache each": (["-no-kvu"], []), "one cache": (["-kvu"], [])}], measure)

    def start(self, model: Path, first: bool) -> Speed:
        def measure(choice: Choice) -> float:
            start = partial(self.run, "llama-bench", model, ["-p", 0, "-n", 1, "-r", 1, "--no-warmup"], choice)
            return self.runner.first_start(start) if first else 1 / min(start().seconds for _ in range(3))

        return self.best(self.groups(), measure)

    def version(self) -> str:
        output = self.runner.run([self.folder / "llama-batched-bench", "--version"])
        found = re.search(r"version: (.*)", output.stdout + output.stderr)
        return found[1] if found else "of an unknown version"


@cache
def vulkan_device(llama: Llama) -> str:
    """Left to itself, llama.cpp takes another GPU or the CPU, and still prints "Vulkan"."""
    listed = llama.runner.run([llama.folder / "llama-bench", "--list-devices"], llama.variables()).stdout
    for name, description in re.findall(r"(Vulkan\d+): (.*)", listed):
        if str(llama.gpu).removesuffix(" (Vulkan)") in description:
            return str(name)
    raise Unmeasured(f"llama.cpp does not list {llama.gpu}")


@cache
def check_vectors(llama: Llama, model: Path) -> None:
    """Asks the running program which instructions it uses."""
    output = llama.run("llama-completion", model, ["-c", 256, "-p", "a", "-n", 1, "-no-cnv"], ([], []))
    if not re.search(r"\b(AVX2|NEON) = 1", output.stdout + output.stderr):
        raise Unmeasured("llama.cpp's CPU library uses neither AVX2 nor NEON")


@dataclass(frozen=True)
class Torch:
    runner: Runner
    python: Path
    device: str

    def step(self, layers: int, batch: int, seq: int, precisions: Sequence[str]) -> Speed:
        speeds = [Speed(self.run("torch_step", layers, batch, seq, precision)["tok_s"], precision) for precision in precisions]
        return max(speeds, key=lambda speed: speed.rate)

    def lora_step(self, layers: int, batch: int, seq: int, precision: str) -> Speed:
        record = self.run("peft_step", layers, batch, seq, precision)
        return Speed(record["tok_s"], precision, record["peak_bytes"])

    def run(self, module: str, *arguments: object) -> Any:
        command = [self.python, "-B", "-m", f"comparison.{module}", self.device, *arguments]
        return self.runner.run(command, {"PYTHONPATH": str(Path(__file__).parent.parent)}).records()[0]

    def version(self) -> str:
        return self.runner.run([self.python, "-c", "import importlib.metadata as m; print(m.version('torch'))"]).stdout.strip()
