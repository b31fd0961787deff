"""Times a training step in PyTorch."""

import sys
import time
from collections.abc import Callable

import torch


def open_device(kind: str) -> str:
    """PyTorch's name for `cpu` or `gpu`."""
    if kind == "cpu":
        return kind
    if not torch.accelerator.is_available():
        sys.exit("PyTorch finds no GPU")
    return str(torch.accelerator.current_accelerator().type)


def tokens_per_second(
    device: str, precision: str, tokens: int, loss: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer
) -> float:
    """The best of four laps. The host waits only at the end of each."""
    torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")

    def lap(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        value.item()
        return steps * tokens / (time.perf_counter() - start)

    return max(lap(1 if device == "cpu" else 8) for _ in range(4))
