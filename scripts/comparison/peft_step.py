"""Times a step of LoRA 16 on all linear layers of SmolLM2-135M's shape, in PEFT on eager PyTorch with fused AdamW.

usage: python -m comparison.peft_step DEVICE LAYERS BATCH SEQ fp32|bf16
"""

import json
import sys

import peft
import torch
import transformers

from .timing import open_device, tokens_per_second

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}


def main(device: str, layers: int, batch: int, seq: int, precision: str) -> None:
    config = transformers.LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False, **SHAPE)
    base = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16 if precision == "bf16" else torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4, fused=True)
    tokens = torch.randint(config.vocab_size, (batch, seq), device=device)
    speed = tokens_per_second(device, precision, batch * seq, lambda: model(tokens, labels=tokens).loss, optimizer)
    print(json.dumps({"tok_s": speed, "peak_bytes": 0 if device == "cpu" else torch.accelerator.max_memory_allocated()}))


if __name__ == "__main__":
    main(open_device(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
