"""Repeats a `shadelm train --new` run in PyTorch, and prints both validation losses.

usage: torch_recipe.py RUN TEXT [SEED]

RUN is the output folder of a shuffled run on the one file TEXT, with no --val and the cosine schedule.
The initial weights and the order are PyTorch's own, so the two losses differ as those of two seeds do.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, get_cosine_schedule_with_warmup

RESIDUAL = ("o_proj.weight", "down_proj.weight")


def windows(ids: torch.Tensor, seq: int) -> torch.Tensor:
    """Rows of seq + 1 tokens, each starting on the last one of the row before."""
    return ids.unfold(0, seq + 1, seq)


def mean_loss(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(rows[:, :-1], use_cache=False).logits.flatten(0, 1), rows[:, 1:].flatten())


def shuffled(count: int) -> Iterator[int]:
    while True:
        yield from torch.randperm(count).tolist()


def main(run: Path, text: Path, seed: int) -> None:
    record = json.loads((run / "training.json").read_text())
    recipe = record["recipe"]
    if record["val"] or recipe["no-shuffle"] or recipe["schedule"] != "cosine":
        sys.exit(__doc__)
    batch, seq, steps = recipe["batch"] * recipe["accumulate"], recipe["seq"], recipe["steps"]
    tokenizer = Tokenizer.from_file(str(run / "tokenizer.json"))
    ids = torch.tensor(tokenizer.encode(text.read_text(), add_special_tokens=False).ids)
    held = min((len(ids) - 1) // 20, recipe["val-batches"] * batch * seq)
    train, val = windows(ids[:-held], seq), windows(ids[-held - 1 :], seq)

    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(run)
    for dropout in ("attn_pdrop", "embd_pdrop", "resid_pdrop"):
        setattr(config, dropout, 0.0)
    model = AutoModelForCausalLM.from_config(config)
    # transformers scales these for GPT-2 alone.
    for name, weight in model.named_parameters():
        if name.endswith(RESIDUAL):
            weight.data /= math.sqrt(2 * config.num_hidden_layers)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.dim() == dims], "weight_decay": decay}
        for dims, decay in ((1, 0.0), (2, recipe["weight-decay"]))
    ]
    optimizer = torch.optim.AdamW(groups, lr=recipe["lr"], betas=(recipe["beta1"], recipe["beta2"]))
    schedule = get_cosine_schedule_with_warmup(optimizer, recipe["warmup"], steps)

    order = shuffled(len(train))
    for _ in range(steps):
        mean_loss(model, train[[next(order) for _ in range(batch)]]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe["clip"] or math.inf)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    reported = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
    with torch.no_grad():
        print(f"shadelm, as it reports:          {reported:.4f}")
        print(f"shadelm's model in transformers: {mean_loss(AutoModelForCausalLM.from_pretrained(run), val):.4f}")
        print(f"PyTorch, seed {seed}:                 {mean_loss(model, val):.4f}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) == 4 else 1)
