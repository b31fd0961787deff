"""As examples/decode_speed.rs, through the C library.

usage: c_speed.py LIBRARY MODEL DEVICE TOKENS
"""

import ctypes
import sys
import time
from ctypes import c_bool, c_char_p, c_float, c_size_t, c_uint32, c_uint64, c_void_p


class Options(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("tokenizer", "device", "weights", "math", "kernels")),
        ("context", c_size_t),
        ("batch", c_size_t),
        ("memory", c_uint64),
    )


class Settings(ctypes.Structure):
    _fields_ = (
        ("max_tokens", c_size_t),
        ("seed", c_uint64),
        ("temperature", c_float),
        ("top_k", c_uint32),
        *((name, c_float) for name in ("top_p", "min_p", "repeat_penalty")),
        ("ignore_eos", c_bool),
    )


class Tokens(ctypes.Structure):
    _fields_ = (("ids", ctypes.POINTER(c_uint32)), ("count", c_size_t))


def main(path: str, name: str, device: str, tokens: int) -> None:
    library = ctypes.CDLL(path)
    library.shadelm_open.restype, library.shadelm_last_error.restype = c_void_p, c_char_p
    model = c_void_p(library.shadelm_open(name.encode(), ctypes.byref(Options(device=device.encode(), weights=b"q8"))))
    prompt, settings = Tokens((c_uint32 * 1)(1), 1), Settings(max_tokens=tokens + 1, temperature=0.8, top_p=0.9, ignore_eos=True)
    times: list[float] = []

    def note(_output: int, _user: int) -> bool:
        times.append(time.perf_counter())
        return True

    callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p)(note)
    for _ in range(4):
        if not model or library.shadelm_generate(
            model, ctypes.byref(prompt), c_size_t(1), ctypes.byref(settings), callback, None
        ):
            sys.exit(library.shadelm_last_error().decode())
        print(tokens / (times[-1] - times[-1 - tokens]))
    library.shadelm_free(model)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
