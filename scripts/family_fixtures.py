"""Makes a family's fixture with transformers: a tiny random model, its greedy run, its gradients and some training steps.

usage: python scripts/family_fixtures.py MODEL_TYPE...    (needs torch and transformers)
"""

import itertools
import json
import struct
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
SOURCE = f"transformers {transformers.__version__} with PyTorch {torch.__version__}, f32"
VOCAB = 101
# The sizes fit no tile, and the settings are far enough from the defaults that ignoring one changes the logits.
COMMON: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 28,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "mistral": {"num_hidden_layers": 2, "head_dim": 8, "sliding_window": 11, "rope_theta": 500.0},
    "smollm3": {"num_hidden_layers": 5},
}
PROMPT, GENERATED = 37, 16
# The least gap between the two best logits. Rounding cannot change a greedy token that leads by this much.
MIN_MARGIN = 0.08
BATCH, SEQ, STEPS = 3, 37, 8
LR, BETA1, BETA2, EPS, WEIGHT_DECAY, CLIP = 0.002, 0.9, 0.95, 1e-8, 0.5, 1.0


def rounded(values: Any) -> list[float]:
    return [float(f"{float(value):.7g}") for value in values]


def write_json(path: Path, keys: dict[str, Any]) -> None:
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in keys.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def random_model(model_type: str) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **COMMON | FAMILIES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        mean, deviation = (1.0, 0.2) if weight.dim() == 1 else (0.0, 1.5 / weight.shape[1] ** 0.5)
        torch.nn.init.normal_(weight, mean, deviation)
    return model.eval()


def greedy_run(model: Any) -> dict[str, Any]:
    ids = torch.randint(VOCAB, (PROMPT,)).tolist()
    rows = []
    for _ in range(GENERATED):
        rows.append(model(torch.tensor([ids])).logits[0, -1].detach())
        ids.append(int(rows[-1].argmax()))
    logits = torch.stack(rows)
    best = logits.topk(2).values
    return {
        "model": ".",
        "prompt_ids": ids[:PROMPT],
        "ids": ids[PROMPT:],
        "logprobs": rounded(logits.log_softmax(-1).amax(-1)),
        "margins": rounded(best[:, 0] - best[:, 1]),
        "last_logits": rounded(logits[0]),
        "source": SOURCE,
    }


def train(model: Any, folder: Path) -> None:
    rows = BATCH * SEQ
    tokens = torch.randint(VOCAB // 4, (STEPS * rows + 1,))
    # No step reaches these, so a run can hold them out for validation.
    tokens = torch.cat([tokens, tokens[: 2 * rows + 5]])
    header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
    (folder / "tokens.bin").write_bytes(header + struct.pack(f"<{len(tokens)}H", *tokens.tolist()))

    weights = list(model.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.dim() == rank], "weight_decay": decay}
        for rank, decay in [(2, WEIGHT_DECAY), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(BETA1, BETA2), eps=EPS)
    losses, norms = [], []
    for step in range(STEPS):
        batch = tokens[step * rows : (step + 1) * rows + 1]
        loss = torch.nn.functional.cross_entropy(model(batch[:-1].view(BATCH, SEQ)).logits.view(rows, VOCAB), batch[1:])
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            save_file({name: weight.grad for name, weight in model.named_parameters()}, folder / "grads.safetensors")
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights, CLIP))
        optimizer.step()

    recipe = {"batch": BATCH, "seq": SEQ, "steps": STEPS, "schedule": "constant", "lr": LR, "beta1": BETA1, "beta2": BETA2}
    results = {"losses": rounded(losses), "grad_norms": rounded(norms), "source": SOURCE}
    write_json(folder / "train.json", recipe | {"eps": EPS, "weight_decay": WEIGHT_DECAY, "clip": CLIP} | results)


def make(model_type: str) -> None:
    for seed in itertools.count():
        torch.manual_seed(seed)
        model = random_model(model_type)
        expected = greedy_run(model)
        if min(expected["margins"]) > MIN_MARGIN and len(set(expected["ids"])) > GENERATED // 2:
            break
    folder = FIXTURES / f"hf-{model_type}"
    model.save_pretrained(folder)
    write_json(folder / "expected.json", expected)
    train(model, folder)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name)
