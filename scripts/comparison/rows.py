"""What is compared, the most important first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .ours import SAMPLING, Shadelm
from .peers import Llama, Torch
from .process import Speed

SMALL = ["smollm2-135m", "gpt2-124m", "openelm-270m"]
MEDIUM, LARGE = "llama3.2-1b", "llama2-7b"
# A dense hybrid with delta nets, and a model with windows.
NEWER = ["qwen3.5-0.8b", "gemma3-1b"]
# With `q4`, its experts stay in MXFP4, as they are published.
EXPERTS = "gpt-oss-20b"
# Its rows are whole blocks of the K-quants.
EVERY_TYPE = "stories110m"
WRITTEN, K_QUANTS = ["f32", "f16", "bf16", "q8", "q4_0"], ["q4_k_m", "q5_k_m", "q6_k"]


@dataclass(frozen=True)
class Row:
    work: str
    beside: str
    target: float | None
    ours: Callable[[], Speed]
    theirs: Callable[[], Speed]
    # The share of the device's bandwidth that meets the target as well, and the bytes read for each token.
    bandwidth: tuple[float, Callable[[], int]] | None = None
    # The largest share of the peer's memory that meets the target.
    memory: float | None = None


@dataclass(frozen=True)
class Rows:
    shadelm: Shadelm
    llama: Llama
    torch: Torch
    # Tiny models and few tokens, which show only that everything runs.
    quick: bool

    def on_gpu(self) -> list[Row]:
        return [
            *(self.decode(shape, "q8", 2.5) for shape in SMALL),
            *(self.prefill(shape, 3) for shape in SMALL),
            self.prefill(MEDIUM, 1.5),
            self.train(4, 64, ["fp32", "tf32", "bf16"], 3),
            *(self.decode(MEDIUM, weights, 2) for weights in ["q8", "q4_0"]),
            *(row for shape in [SMALL[0], MEDIUM] for row in [self.decode(shape, "q8", 2, depth=4096), self.batch(shape)]),
            *(self.train(16, 1024, [precision], target) for precision, target in [("fp32", 2), ("tf32", 1.25), ("bf16", None)]),
            self.lora("bf16", 1, memory=0.5),
            *(self.start(first) for first in [False, True]),
            *self.own(),
            *(self.decode(LARGE, weights, target) for weights, target in [("q8", 1.5), ("q4_0", 1.75)]),
            self.prefill(LARGE, 1.5),
            *(row for shape in NEWER for row in [self.decode(shape, "q4_k_m", 1.5), self.prefill(shape, 1, weights="q4_k_m")]),
            self.decode(EXPERTS, "q4", 1.5),
            self.prefill(EXPERTS, 1, weights="q4"),
            self.prefill(MEDIUM, 1.5, tokens=5120),
        ]

    def on_cpu(self) -> list[Row]:
        return [
            *(row for shape in SMALL for row in [self.decode(shape, "q8", 1.2, tokens=64), self.prefill(shape, 1.2)]),
            self.decode(SMALL[0], "q4_0", 1.2, tokens=64),
            self.train(4, 64, ["fp32"], 1.2),
            self.lora("fp32", 1.5),
            self.start(first=False),
            *self.own(tokens=64),
            *(self.decode(EVERY_TYPE, weights, 1.2, 64, bandwidth=0.9) for weights in WRITTEN + K_QUANTS),
            *(self.decode(MEDIUM, weights, 1.2, 16, bandwidth=0.9) for weights in ["q8", "q4_0", "q4_k_m"]),
            self.prefill(MEDIUM, 1.2, tokens=128),
            *(row for shape in NEWER for row in [self.decode(shape, "q4_k_m", 1.2, 16), self.prefill(shape, 1.2, 128, "q4_k_m")]),
            self.decode(EXPERTS, "q4", 1.2, 8),
            self.prefill(EXPERTS, 1.2, 64, "q4"),
        ]

    def shape(self, shape: str) -> str:
        return "stories15m" if self.quick else shape

    def count(self, tokens: int) -> int:
        return -(-tokens // 32) if self.quick else tokens

    def file(self, shape: str, weights: str) -> Path:
        if weights in K_QUANTS:
            return self.llama.quantized(self.file(shape, "q8"), weights)
        return self.shadelm.file(self.shape(shape), weights)

    def decode(
        self, shape: str, weights: str, target: float | None, tokens: int = 128, depth: int = 0, bandwidth: float = 0
    ) -> Row:
        file, count, deep = partial(self.file, shape, weights), self.count(tokens), self.count(depth)
        return Row(
            f"Decode {tokens}{f' after {depth:,}' if depth else ''}, `{shape}` {weights}",
            "llama.cpp",
            target,
            lambda: self.shadelm.bench(file(), "--prefill", 0, "--decode", count, "--depth", deep),
            lambda: self.llama.bench(file(), decode=count, depth=deep),
            (bandwidth, lambda: self.shadelm.step_bytes(file())) if bandwidth else None,
        )

    def prefill(self, shape: str, target: float, tokens: int = 512, weights: str = "q8") -> Row:
        file, count = partial(self.file, shape, weights), self.count(tokens)
        return Row(
            f"Prefill {tokens:,}, `{shape}` {weights}",
            "llama.cpp",
            target,
            lambda: self.shadelm.bench(file(), "--prefill", count, "--decode", 0),
            lambda: self.llama.bench(file(), prefill=count),
        )

    def batch(self, shape: str) -> Row:
        file, batch, count = partial(self.shadelm.file, self.shape(shape), "q8"), 2 if self.quick else 32, self.count(128)
        return Row(
            f"Decode 128 in a batch of 32, `{shape}` q8",
            "llama.cpp",
            2,
            lambda: self.shadelm.bench(file(), "--prefill", 0, "--decode", count, "--depth", 16, "--batch", batch),
            lambda: self.llama.batch(file(), batch, 16, count),
        )

    def start(self, first: bool) -> Row:
        file = partial(self.shadelm.file, self.shape(SMALL[0]), "q8")
        work = f"Starts a second, up to the first token, `{SMALL[0]}` q8, with {'empty' if first else 'warm'} caches"
        return Row(work, "llama.cpp", 1, lambda: self.shadelm.start(file(), first), lambda: self.llama.start(file(), first))

    def train(self, batch: int, seq: int, precisions: Sequence[str], target: float | None) -> Row:
        sizes = (1, 1, 8) if self.quick else (12, batch, seq)
        beside = f"PyTorch {precisions[0]}" if len(precisions) == 1 else "PyTorch's fastest"
        theirs = partial(self.torch.step, *sizes, precisions)
        return Row(f"Train `gpt2-124m`, {batch}×{seq}", beside, target, self.training(batch, seq), theirs)

    def lora(self, precision: str, target: float, memory: float | None = None) -> Row:
        layers, batch, seq = (1, 1, 8) if self.quick else (30, 4, 512)
        ours = partial(self.shadelm.bench, f"shape:{self.shape(SMALL[0])}", "--train", f"{batch}x{seq}", "--lora", 16)
        theirs = partial(self.torch.lora_step, layers, batch, seq, precision)
        return Row(f"Train `{SMALL[0]}`, 4×512, LoRA 16", f"PEFT {precision}", target, ours, theirs, memory=memory)

    def training(self, batch: int, seq: int, *flags: object) -> Callable[[], Speed]:
        model, size = ("shape:stories260k", "1x8") if self.quick else ("shape:gpt2-124m", f"{batch}x{seq}")
        return partial(self.shadelm.bench, model, "--train", size, *flags)

    def own(self, tokens: int = 128) -> list[Row]:
        """Rows that set shadelm beside itself."""
        model, count = f"shape:{self.shape(SMALL[0])}", self.count(tokens)
        greedy = partial(self.shadelm.bench, model, "--weights", "q8", "--prefill", 0, "--decode", count)
        sampled = partial(greedy, *SAMPLING)
        interfaces = {"`run`": Shadelm.run, "the server": Shadelm.serve, "Rust": Shadelm.rust, "C": Shadelm.c}
        return [
            Row("Sample with `-t 0.8 -p 0.9`", "greedy", 0.95, sampled, greedy),
            Row("Train `gpt2-124m`, 4×64, LoRA 16", "a full step", 1, self.training(4, 64, "--lora", 16), self.training(4, 64)),
            *(
                Row(f"Sample through {name}", "`bench`", 0.95, partial(method, self.shadelm, model, count), sampled)
                for name, method in interfaces.items()
            ),
        ]
