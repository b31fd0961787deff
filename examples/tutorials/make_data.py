"""Writes the tool-calling tutorial's data into the folder `calls`, from the other tutorials' model-written data.

usage: python examples/tutorials/make_data.py
"""

import json
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parent.parent
PARAMETERS = {"type": "object", "properties": {key: {"type": "string"} for key in ["task", "day", "time"]}}
TOOL = {"type": "function", "function": {"name": "set_reminder", "parameters": PARAMETERS}}


def read(name: str) -> list[Any]:
    return [json.loads(line) for line in (EXAMPLES / f"{name}.jsonl").read_text().splitlines()]


def call(note: Any, answer: Any) -> list[Any]:
    function = {"name": "set_reminder", "arguments": json.loads(answer["content"])}
    return [note, {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}]


Path("calls").mkdir(exist_ok=True)
for split, count, questions in [("train", 84, "train"), ("test", 20, "valid")]:
    chats = [call(*record["messages"]) for record in read(f"reminders/{split}")[:count]]
    # Some chats need no call, so that the model learns when to make one.
    for pair in read(f"tutorials/brief/{questions}")[::4]:
        chats.append([{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["chosen"]}])
    Path(f"calls/{split}.jsonl").write_text("".join(json.dumps({"tools": [TOOL], "messages": chat}) + "\n" for chat in chats))
