"""Writes tests/fixtures/tokenizers/cases.json: folders whose files leave out or contradict a fact, and transformers' ids.

usage: python scripts/tokenizer_cases.py
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import transformers

OUT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tokenizers" / "cases.json"
TOKENIZER, CONFIG, MAP, ADDED = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
JINJA = "chat_template.jinja"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role[0] }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)
OTHER = "{% for m in messages %}{{ m.role[0] | upper }}:{{ m.content }}{{ eos_token }}{% endfor %}"
OTHER += "{{ 'A:' if add_generation_prompt }}"
TEXTS = ["a <new> a", " a<turn>a</s> a", "b<s><end>x<old>"]
CHAT = [("system", "s"), ("user", " a <new>"), ("assistant", "<new>é\n"), ("user", "")]
MESSAGES = [{"role": role, "content": content} for role, content in CHAT]
SPECIALS = ["<unk>", "<s>", "</s>", "<turn>", "<end>"]
# Each vocabulary has the special tokens, the bytes, and three more.
NEW = len(SPECIALS) + 256 + 3

Files = dict[str, Any]


def token(content: str, **flags: bool) -> dict[str, Any]:
    plain = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"content": content} | plain | flags


TOKENS = {index: token(text) for index, text in enumerate(SPECIALS)} | {NEW: token("<new>")}


def listed(tokens: dict[int, Any]) -> Files:
    return {"added_tokens": [{"id": index} | one for index, one in tokens.items()]}


def without(*ids: int) -> dict[int, Any]:
    return {index: one for index, one in TOKENS.items() if index not in ids}


def base(pieces: list[str], merge: tuple[str, str], byte_fallback: bool) -> Any:
    vocab = {text: index for index, text in enumerate(SPECIALS + pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [merge], byte_fallback=byte_fallback))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    if byte_fallback:
        steps, decoders = tokenizers.normalizers, tokenizers.decoders
        tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
        strip = decoders.Strip(content=" ", left=1)
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip])
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return json.loads(tokenizer.to_str()) | listed(TOKENS)


BASES = {
    "bytes": base([*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġa", "zz", "yy"], ("Ġ", "a"), False),
    "pieces": base([*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"], ("▁", "a"), True),
}
SETTINGS = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
DECODER = {"added_tokens_decoder": TOKENS}
GPT2 = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<unk>"}
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
STRIPPING = TOKENS | {NEW: token("<new>", lstrip=True, rstrip=True)}
RENAMED = TOKENS | {NEW: token("<old>")}
BARE = listed(without(1, 2, 3, 4, NEW))

# The keys for TOKENIZER and CONFIG lie over the base and SETTINGS, and None takes a key of CONFIG away.
BYTES: dict[str, Files] = {
    "all files agree": {CONFIG: DECODER, MAP: {"eos_token": "</s>"}, ADDED: {"<new>": NEW}, JINJA: TEMPLATE},
    "tokens only in the decoder": {TOKENIZER: BARE, CONFIG: DECODER},
    "tokens only in the decoder, by class": {TOKENIZER: BARE, CONFIG: DECODER | GPT2},
    "tokens missing from the decoder": {CONFIG: {"added_tokens_decoder": without(3, NEW)}},
    "tokens only in added_tokens.json": {TOKENIZER: BARE, ADDED: {"<new>": NEW, "<turn>": 3}},
    "tokens only in the config's list": {TOKENIZER: BARE, CONFIG: {"additional_special_tokens": ["<turn>", "<new>"]}},
    "tokens only in the map's list": {TOKENIZER: BARE, MAP: {"additional_special_tokens": ["<turn>", "<new>"]}},
    "tokens only as extra names": {TOKENIZER: BARE, CONFIG: {"extra_special_tokens": {"a_token": "<turn>"}, "b_token": "<new>"}},
    "new tokens in the order of their names": {TOKENIZER: BARE, CONFIG: {"pad_token": "<old>", "sep_token": "<new>"}},
    "a token in no file": {TOKENIZER: listed(without(3, NEW))},
    "a stale id in the decoder": {TOKENIZER: BARE, CONFIG: {"added_tokens_decoder": {9: token("<turn>"), 900: token("<new>")}}},
    "a stale token in added_tokens.json": {ADDED: {"<old>": NEW}},
    "added_tokens.json beside a decoder": {CONFIG: DECODER, ADDED: {"<old>": NEW + 1}},
    "a stale token in tokenizer.json": {TOKENIZER: listed(RENAMED), CONFIG: DECODER},
    "a stale token in tokenizer.json, by class": {TOKENIZER: listed(RENAMED), CONFIG: DECODER | GPT2},
    "flags only in the decoder": {CONFIG: {"added_tokens_decoder": STRIPPING}},
    "flags only in tokenizer.json": {TOKENIZER: listed(STRIPPING), ADDED: {"<new>": NEW}},
    "stale flags in tokenizer.json": {TOKENIZER: listed(STRIPPING), CONFIG: DECODER},
    "flags only in the map": {TOKENIZER: listed(without(NEW)), MAP: {"pad_token": STRIPPING[NEW]}},
    "EOS only in the map": {CONFIG: {"eos_token": None}, MAP: {"eos_token": token("<end>")}},
    "stale EOS in the config": {MAP: {"eos_token": "<end>"}},
    "stale EOS in the map": {CONFIG: DECODER, MAP: {"eos_token": "<end>"}},
    "stale add_bos_token, off": {CONFIG: {"add_bos_token": False}},
    "stale add_bos_token, on": {TOKENIZER: {"post_processor": None}, CONFIG: {"add_bos_token": True}},
    "a stale template in the config": {JINJA: OTHER},
    "a template only in its file": {CONFIG: {"chat_template": None}, JINJA: OTHER},
    "a default among more templates": {JINJA: TEMPLATE, "additional_chat_templates/default.jinja": OTHER},
    "a stale template of a processor": {"chat_template.json": {"chat_template": OTHER}},
    "templates by name": {CONFIG: {"chat_template": {"tool_use": TEMPLATE, "default": OTHER}}},
    "a template with another named token": {CONFIG: {"sep_token": "<end>"}, JINJA: TEMPLATE.replace("eos_token", "sep_token")},
    "add_prefix_space, by class": {CONFIG: GPT2 | {"add_prefix_space": True}},
    "add_prefix_space with no class to read it": {CONFIG: {"add_prefix_space": True}},
}
PIECES: dict[str, Files] = {
    "SentencePiece's own spaces": {},
    "Llama's class": {CONFIG: LLAMA},
    "Llama's class with legacy": {CONFIG: LLAMA | {"legacy": True}},
    "Llama's class with no prefix": {CONFIG: LLAMA | {"add_prefix_space": False}},
    "Llama's default tokens": {TOKENIZER: listed(without(1, 2)), CONFIG: LLAMA | {"bos_token": None, "eos_token": None}},
}


def case(name: str, kind: str, files: Files) -> Any:
    settings = {key: value for key, value in (SETTINGS | files.get(CONFIG, {})).items() if value is not None}
    files = files | {TOKENIZER: files.get(TOKENIZER, {}), CONFIG: settings}
    with tempfile.TemporaryDirectory() as folder:
        for file, content in (files | {TOKENIZER: BASES[kind] | files[TOKENIZER]}).items():
            path = Path(folder, file)
            path.parent.mkdir(exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    prompts = [tokenizer.encode(text) for text in TEXTS]
    return {"name": name, "base": kind, "files": files, "prompts": prompts, "chat": chat, "eos": tokenizer.eos_token_id}


def main() -> None:
    cases = [case(name, kind, files) for kind, group in [("bytes", BYTES), ("pieces", PIECES)] for name, files in group.items()]
    head = {"transformers": transformers.__version__, "texts": TEXTS, "messages": MESSAGES, "bases": BASES}
    lines = ",\n".join(json.dumps(one, ensure_ascii=False) for one in cases)
    OUT.write_text(f'{json.dumps(head, ensure_ascii=False)[:-1]}, "cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
