"""The OpenELM int8 program's c_init, c_openelm_forward and c_generate, on shadelm's C library.

python examples/openelm.py target/release/libshadelm.so MODEL 1,2,3 1,4,5 --steps 32
"""

import argparse
import ctypes as c
import json
from collections.abc import Sequence


class Options(c.Structure):
    _fields_ = (
        ("tokenizer", c.c_char_p),
        ("device", c.c_char_p),
        ("weights", c.c_char_p),
        ("math", c.c_char_p),
        ("kernels", c.c_char_p),
        ("context", c.c_size_t),
        ("batch", c.c_size_t),
        ("memory", c.c_uint64),
    )


class Settings(c.Structure):
    _fields_ = (
        ("max_tokens", c.c_size_t),
        ("seed", c.c_uint64),
        ("temperature", c.c_float),
        ("top_k", c.c_uint32),
        ("top_p", c.c_float),
        ("min_p", c.c_float),
        ("repeat_penalty", c.c_float),
        ("ignore_eos", c.c_bool),
    )


class Info(c.Structure):
    _fields_ = (
        ("vocab", c.c_size_t),
        ("context", c.c_size_t),
        ("batch", c.c_size_t),
        ("device", c.c_char_p),
        ("settings", Settings),
    )


class Tokens(c.Structure):
    _fields_ = (("ids", c.POINTER(c.c_uint32)), ("count", c.c_size_t))


class Feed(c.Structure):
    _fields_ = (("sequence", c.c_size_t), ("position", c.c_size_t), ("tokens", Tokens))


class Output(c.Structure):
    _fields_ = (
        ("prompt", c.c_size_t),
        ("token", c.c_uint32),
        ("logprob", c.c_float),
        ("text", c.c_char_p),
        ("text_length", c.c_size_t),
        ("finish", c.c_int),
    )


Callback = c.CFUNCTYPE(c.c_bool, c.POINTER(Output), c.c_void_p)


def tokens(ids: Sequence[int]) -> Tokens:
    return Tokens((c.c_uint32 * len(ids))(*ids), len(ids))


class Model:
    def __init__(self, library: str, name: str, options: Options) -> None:
        """c_init: `options.batch` and `options.context` size the cache."""
        self.lib = c.CDLL(library)
        self.lib.shadelm_last_error.restype = c.c_char_p
        self.lib.shadelm_open.restype = c.c_void_p
        self.lib.shadelm_info.restype = c.POINTER(Info)
        self.handle = c.c_void_p(self.lib.shadelm_open(name.encode(), c.byref(options)))
        self.check(0 if self.handle else -1)
        self.vocab: int = self.lib.shadelm_info(self.handle).contents.vocab
        self.logits = (c.c_float * 0)()

    def check(self, status: int) -> None:
        if status < 0:
            raise RuntimeError(self.lib.shadelm_last_error().decode())

    def forward(self, data: Sequence[int], position: int) -> list[int]:
        """c_openelm_forward: feeds data[b] to sequence b, and returns each one's likeliest next id."""
        batch = len(data)
        feeds = (Feed * batch)(*(Feed(b, position, tokens([token])) for b, token in enumerate(data)))
        self.logits = (c.c_float * (batch * self.vocab))()
        best = (c.c_uint32 * batch)()
        self.check(self.lib.shadelm_forward(self.handle, feeds, c.c_size_t(batch), self.logits, best))
        return list(best)

    def generate(self, prompts: Sequence[Sequence[int]], steps: int) -> list[list[int]]:
        """c_generate: runs `steps` positions greedily, prompt included, and returns the new ids."""
        batch, length = len(prompts), max(map(len, prompts))
        if steps < length:
            raise ValueError(f"{steps} steps do not reach the end of the prompts")
        for sequence in range(batch):
            self.check(self.lib.shadelm_forget(self.handle, c.c_size_t(sequence)))
        ids: list[list[int]] = [[] for _ in prompts]

        def take(output: "c._Pointer[Output]", _user: int) -> bool:
            ids[output.contents.prompt].append(output.contents.token)
            return True

        settings = Settings(max_tokens=steps - length + 1, ignore_eos=True)
        array = (Tokens * batch)(*map(tokens, prompts))
        arguments = (array, c.c_size_t(batch), c.byref(settings), Callback(take), None)
        self.check(self.lib.shadelm_generate(self.handle, *arguments))
        return ids

    def close(self) -> None:
        self.lib.shadelm_free(self.handle)
        self.handle = c.c_void_p()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("model")
    parser.add_argument("prompts", nargs="+", help="ids with commas, of equal length")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--device", type=str.encode)
    parser.add_argument("--math", type=str.encode)
    args = parser.parse_args()
    prompts = [[int(token) for token in text.split(",")] for text in args.prompts]
    if len(set(map(len, prompts))) > 1:
        parser.error("the prompts differ in length")

    options = Options(device=args.device, math=args.math, batch=len(prompts))
    model = Model(args.library, args.model, options)
    for position, column in enumerate(zip(*prompts, strict=True)):
        best = model.forward(column, position)
    logits, columns = list(model.logits), [best]
    for position in range(len(prompts[0]), args.steps):
        columns.append(model.forward(columns[-1], position))

    for b, generated in enumerate(model.generate(prompts, args.steps)):
        result = {
            "forward": [column[b] for column in columns],
            "generate": generated,
            "first_logits": logits[b * model.vocab :][:8],
        }
        print(json.dumps(result))
    model.close()


if __name__ == "__main__":
    main()
