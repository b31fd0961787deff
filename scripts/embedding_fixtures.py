"""Writes tests/fixtures/embed-*: tiny random models, with the vectors that sentence-transformers gives for them."""

import json
import string
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
SIZES = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
MAX_TOKENS = 48
TEXTS = ["a", "The Café is open!", "one two three four five six seven", "你好, unknown", "long text " * 30]


def wordpiece() -> Any:
    letters = [prefix + letter for prefix in ["", "##"] for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, "the", "one", "open", "##en", "!", ","]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def byte_level() -> Any:
    """It ends each text with a token, as Qwen3-Embedding's does."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    end = [("<|endoftext|>", 256)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=end)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<|endoftext|>")


def write(name: str, config: Any, tokenizer: Any, pooling: str, prompt: str) -> None:
    """The folder pools in one way and normalizes. `expected` also has the other poolings, before normalizing."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for vector in (weight for weight in model.parameters() if weight.dim() == 1):
            vector += 0.2 * torch.randn_like(vector)
    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        tokenizer.save_pretrained(plain)
        transformer = Transformer(plain, max_seq_length=MAX_TOKENS)

    def embedder(*modules: Any) -> Any:
        return SentenceTransformer(modules=[transformer, *modules], prompts={"query": prompt}, default_prompt_name="query")

    width, folder = config.hidden_size, FIXTURES / name
    whole = embedder(Pooling(width, pooling), Normalize())
    whole.save(str(folder), create_model_card=False)
    models = {"folder": whole} | {mode: embedder(Pooling(width, mode)) for mode in ["mean", "cls", "lasttoken"]}
    expected = {key: model.encode(TEXTS, batch_size=1).astype(float).round(6).tolist() for key, model in models.items()}
    (folder / "embeddings.json").write_text(json.dumps({"texts": TEXTS, **expected}) + "\n")


if __name__ == "__main__":
    write("embed-bert", transformers.BertConfig(vocab_size=63, max_position_embeddings=64, **SIZES), wordpiece(), "mean", "")
    qwen3 = transformers.Qwen3Config(vocab_size=257, num_key_value_heads=1, head_dim=16, max_position_embeddings=64, **SIZES)
    write("embed-qwen3", qwen3, byte_level(), "lasttoken", "Q: ")
    texts = [*TEXTS[:-1], TEXTS[-1] * 10]
    vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts).astype(float).round(6).tolist()
    (FIXTURES / "minilm.json").write_text(json.dumps({"texts": texts, "embeddings": vectors}) + "\n")
