"""Makes training's fixtures with other programs: Parquet, a tiny model with a BPE tokenizer, steps of DPO, and PEFT's adapters.

usage: python scripts/training_fixtures.py parquet|base|dpo|peft...    (needs pyarrow, torch, transformers, peft and trl)
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
BASE = FIXTURES / "tuning" / "base"
WORDS = "the cat sat on a mat and then ran off to eat its tea at noon aaaa banana café 1999 isn't"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
END = "<|endoftext|>"


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def parquet() -> None:
    """Chats whose calls have other arguments in each row, in row groups of two, with another codec for each column."""
    import pyarrow
    import pyarrow.parquet

    def chat(number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages = [
            {"role": "user", "content": f"é {number}"},
            {"role": "assistant", "reasoning_content": "hm", "tool_calls": [call]},
            {"role": "tool", "content": "done"},
            {"role": "assistant", "content": "ok"},
        ]
        tools = [{"type": "function", "function": {"name": name, "description": "Does it."}}]
        return {"id": number, "system": "Be brief.", "messages": messages, "tools": json.dumps(tools)}

    records = [chat(1, "add", {"a": 1, "b": -2.5}), chat(2, "say", {"word": "hi", "loud": True}), chat(3, "sum", {"of": [1, 2]})]
    write_lines(FIXTURES / "records" / "chats.jsonl", records)
    codecs = {
        "id": "gzip",
        "system": "snappy",
        "tools": "zstd",
        "messages.list.element.content": "lz4",
    }
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(
        table,
        FIXTURES / "records" / "chats.parquet",
        row_group_size=2,
        compression=codecs,
        store_schema=False,
        write_statistics=False,
    )


def words(dice: random.Random, most: int) -> str:
    return " ".join(dice.choices(WORDS.split(), k=dice.randint(1, most)))


def base() -> None:
    """Preference pairs of random words, a tokenizer that is trained on their texts, and a random Llama with a tied head."""
    import tokenizers
    import torch
    import transformers

    dice = random.Random(1)
    pairs = [{"prompt": words(dice, 5), "chosen": " " + words(dice, 6), "rejected": "  " + words(dice, 6)} for _ in range(12)]
    write_lines(BASE.parent / "pairs.jsonl", pairs)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([pair[key] for pair in pairs for key in ["prompt", "chosen", "prompt", "rejected"]], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE).save_pretrained(BASE)
    tokenizer.save(str(BASE / "tokenizer.json"), pretty=False)

    torch.manual_seed(1)
    sizes = {
        "hidden_size": 12,
        "intermediate_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    config = transformers.LlamaConfig(
        vocab_size=300,
        max_position_embeddings=64,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.3,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(BASE)


def load_base() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(BASE)


def save_adapter(model: Any, folder: Path) -> None:
    model.peft_config["default"].base_model_name_or_path = "../base"
    model.save_pretrained(folder)
    (folder / "README.md").unlink()


def dpo() -> None:
    """Ten steps of TRL's trainer, on all weights and on a new adapter. AdamW's mean after them holds all ten gradients."""
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from safetensors.torch import save_file

    def as_chat(pair: dict[str, str]) -> dict[str, Any]:
        return {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in pair.items()}

    pairs = [as_chat(json.loads(line)) for line in (BASE.parent / "pairs.jsonl").read_text().splitlines()]
    for name in ["full", "lora"]:
        torch.manual_seed(1)
        model = load_base()
        if name == "lora":
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM")
            )
            save_adapter(model, BASE.parent / "new")
        with tempfile.TemporaryDirectory() as out:
            config = trl.DPOConfig(
                output_dir=out,
                beta=0.3,
                max_steps=10,
                per_device_train_batch_size=3,
                learning_rate=2e-3,
                lr_scheduler_type="constant",
                adam_beta2=0.95,
                weight_decay=0.1,
                train_sampling_strategy="sequential",
                logging_steps=1,
                save_strategy="no",
                use_cpu=True,
                bf16=False,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
            trainer = trl.DPOTrainer(
                model, args=config, train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer
            )
            trainer.train()
        keys = {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins", "accuracy": "rewards/accuracies"}
        steps = {ours: [line[theirs] for line in trainer.state.log_history[:10]] for ours, theirs in keys.items()}
        (BASE.parent / f"dpo-{name}.json").write_text(json.dumps({"source": f"TRL {trl.__version__}, f32", **steps}) + "\n")
        means = {
            "mean/" + key.removeprefix("base_model.model.").replace(".default", ""): trainer.optimizer.state[weight]["exp_avg"]
            for key, weight in model.named_parameters()
            if weight.requires_grad
        }
        save_file(means, BASE.parent / f"dpo-{name}.safetensors")


def adapters() -> None:
    """Adapters with random weights that reach outside the layers or differ by module, and PEFT's logits with them."""
    import peft
    import torch

    cases: dict[str, dict[str, Any]] = {
        "ranks": {
            "rank_pattern": {"v_proj": 3, "layers.1.self_attn.q_proj": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 9},
        },
        "head": {"target_modules": ["q_proj", "lm_head"]},
        "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
        "untied": {"modules_to_save": ["embed_tokens", "model.norm"]},
        "grown": {"modules_to_save": ["embed_tokens", "lm_head"]},
        "tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    }
    logits = {}
    for name, settings in cases.items():
        torch.manual_seed(1)
        model = load_base()
        model.resize_token_embeddings(302 if name == "grown" else 300)
        config = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
        model = peft.get_peft_model(model, peft.LoraConfig(**config))
        with torch.no_grad():
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += 0.2 * torch.randn_like(weight)
            logits[name] = [
                round(float(logit), 5) for logit in model(torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])).logits[0, -1, -16:]
            ]
        save_adapter(model, BASE.parent / name)
    (BASE.parent / "last_logits.json").write_text(json.dumps(logits) + "\n")


if __name__ == "__main__":
    for fixture in sys.argv[1:]:
        {"parquet": parquet, "base": base, "dpo": dpo, "peft": adapters}[fixture]()
