"""Times GPT-2's training step in eager PyTorch, with fused attention and fused AdamW.

usage: python -m comparison.torch_step DEVICE LAYERS BATCH SEQ fp32|tf32|bf16
"""

import json
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

from .timing import open_device, tokens_per_second

WIDTH, HEADS, CONTEXT = 768, 12, 1024
# 50,257 padded to whole tiles, which is faster.
VOCAB = 50304


def layer() -> nn.ModuleList:
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    return nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), *(nn.Linear(*shape) for shape in shapes)])


def loss(model: nn.ModuleList, tokens: Tensor) -> Tensor:
    table, positions, last_norm, *layers = model
    batch, seq = tokens[:, 1:].shape
    x = table(tokens[:, :-1]) + positions.weight[:seq]
    for first_norm, second_norm, joined, output, up, down in layers:
        heads = [part.view(batch, seq, HEADS, -1).transpose(1, 2) for part in joined(first_norm(x)).split(WIDTH, -1)]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + output(mixed.transpose(1, 2).reshape(x.shape))
        x = x + down(functional.gelu(up(second_norm(x)), approximate="tanh"))
    return functional.cross_entropy(last_norm(x).view(-1, WIDTH) @ table.weight.T, tokens[:, 1:].reshape(-1))


def main(device: str, layers: int, batch: int, seq: int, precision: str) -> None:
    tables = [nn.Embedding.from_pretrained(0.02 * torch.randn(rows, WIDTH), freeze=False) for rows in (VOCAB, CONTEXT)]
    model = nn.ModuleList([*tables, nn.LayerNorm(WIDTH), *(layer() for _ in range(layers))]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(VOCAB, (batch, seq + 1), device=device)
    print(json.dumps({"tok_s": tokens_per_second(device, precision, batch * seq, lambda: loss(model, tokens), optimizer)}))


if __name__ == "__main__":
    main(open_device(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
