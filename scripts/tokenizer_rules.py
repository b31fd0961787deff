"""Writes tests/fixtures/tokenizers/rules.json: each family's pipeline around one small vocabulary, and the library's ids.

The vocabulary is trained on the texts with no cuts, so its merges cross every place where a rule may cut.

usage: python scripts/tokenizer_rules.py
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

OUT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tokenizers" / "rules.json"
TEXTS = [
    "They'LL say it's camelCaseHTTPServer, don't THEY'VE",
    "1234567 x12 3.14;/\n/a ...\r\n\r\n  b   ",
    "cafe\u0301 q\u0301x हिन्दी 日本語。 한국",
    " a <end>\n b<s> c\n\n\nd",
]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = [
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
]
REST = [r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
GPT4O = "|".join([*(word + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in WORDS), r"\p{N}{1,3}", *REST])
TEKKEN = "|".join([*WORDS, r"\p{N}", *REST])
CODER = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"]
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def trained(is_byte_level: bool) -> str:
    tokenizer = Tokenizer(models.BPE(byte_fallback=not is_byte_level))
    if is_byte_level:
        tokenizer.pre_tokenizer, tokenizer.decoder = BYTE_LEVEL, decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=370, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), max_token_length=4)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        trainer = trainers.BpeTrainer(vocab_size=370, special_tokens=[f"<0x{byte:02X}>" for byte in range(256)])
    tokenizer.train_from_iterator(TEXTS + ["    "] * 9, trainer)
    return json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})


BASES = {"bytes": trained(True), "pieces": trained(False)}


def case(name: str, base: str, added: list[Any], ignore_merges: bool = False, **steps: Any) -> dict[str, Any]:
    tokenizer = Tokenizer.from_str(BASES[base])
    for stage, step in steps.items():
        setattr(tokenizer, stage, step)
    tokenizer.model.ignore_merges = ignore_merges
    tokenizer.add_tokens([AddedToken("<s>", special=True), *added])
    keys = json.loads(tokenizer.to_str())
    keys["model"] = {"ignore_merges": ignore_merges}
    return {"name": name, "base": base, "keys": keys, "ids": [tokenizer.encode(text).ids for text in TEXTS]}


def cuts(*patterns: str, removed: bool = False, digits: bool = False) -> Any:
    steps = [pre_tokenizers.Split(Regex(pattern), "removed" if removed else "isolated", removed) for pattern in patterns]
    return pre_tokenizers.Sequence([*steps, *[pre_tokenizers.Digits(True)] * digits, BYTE_LEVEL])


def main() -> None:
    end, stripping = AddedToken("<end>", special=True), AddedToken("<end>", special=True, lstrip=True, rstrip=True)
    runs = [AddedToken(run, normalized=False) for run in ["▁▁", "\n\n"]]
    phi3 = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    cases = [
        case("llama-bpe", "bytes", [end], True, pre_tokenizer=cuts(LLAMA3)),
        case("dbrx", "bytes", [stripping], pre_tokenizer=cuts(LLAMA3, removed=True)),
        case("qwen35", "bytes", [end], pre_tokenizer=cuts(QWEN35), normalizer=normalizers.NFC()),
        case("gpt-4o", "bytes", [end], pre_tokenizer=cuts(GPT4O)),
        case("tekken", "bytes", [end], True, pre_tokenizer=cuts(TEKKEN)),
        case("deepseek-coder", "bytes", [end], pre_tokenizer=cuts(*CODER, digits=True)),
        case("gemma4", "pieces", [end, *runs], pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous")),
        case("Phi-3", "pieces", [AddedToken(text, special=True, rstrip=True) for text in ["<end>", "</s>"]], normalizer=phi3),
    ]
    head = {"texts": TEXTS, "bases": {name: json.loads(base) for name, base in BASES.items()}}
    lines = ",\n".join(json.dumps(one, ensure_ascii=False) for one in cases)
    OUT.write_text(f'{json.dumps(head, ensure_ascii=False)[:-1]}, "cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
