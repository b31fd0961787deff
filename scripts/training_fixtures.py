"""Makes the fixtures of training with other programs: Parquet files, a BPE tokenizer, steps of DPO, and PEFT's adapters.

usage: python scripts/training_fixtures.py parquet|bpe|dpo|peft...    (needs pyarrow, tokenizers, torch, transformers, peft and trl)
"""

import json
import sys
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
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
        table, FIXTURES / "records" / "chats.parquet", row_group_size=2, compression=codecs, store_schema=False, write_statistics=False
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"parquet": parquet}[name]()
