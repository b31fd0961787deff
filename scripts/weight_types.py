"""Writes what shadelm takes from llama.cpp's `gguf` package: the grids of the IQ types, and a fixture of every type.

The fixture has random blocks under each type's name, and the package's values for them under `NAME.f32`.
"""

from pathlib import Path

import gguf
import numpy as np

ROOT = Path(__file__).parent.parent
GRIDS = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TYPES = [*GRIDS, "IQ1_M", "IQ4_NL", "IQ4_XS", "MXFP4", "TQ1_0", "TQ2_0", *K_QUANTS, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
WEIGHTS = 512


def main() -> None:
    for name in GRIDS:
        grid = bytes.fromhex(getattr(gguf.quants, name).grid_hex.decode())
        (ROOT / f"src/tensor/grids/{name.lower()}.bin").write_bytes(grid)

    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(ROOT / "tests/fixtures/weight-types.gguf", "none")
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (1024, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
        row = blocks[finite][: WEIGHTS // block].reshape(1, -1)
        writer.add_tensor(name, row, raw_dtype=kind)
        writer.add_tensor(f"{name}.f32", gguf.dequantize(row, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
