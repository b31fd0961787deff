"""Asks a local `shadelm serve` each question of a JSON Lines file, with the `openai` client, and scores the answers.

A record is a chat whose last message is the right answer, or a preference pair, of which only the length is scored.

usage: python examples/tutorials/score.py FILE [PORT]
"""

import json
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(base_url=f"http://127.0.0.1:{sys.argv[2] if sys.argv[2:] else 8080}/v1", api_key="none")
records = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
right, tokens = 0, 0
for record in records:
    *question, answer = record.get("messages") or [{"role": "user", "content": record["prompt"]}, record]
    tools = {"tools": record["tools"]} if "tools" in record else {}
    reply = client.chat.completions.create(model="any", messages=question, temperature=0, max_tokens=100, **tools)
    message = reply.choices[0].message
    calls = [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in message.tool_calls or []]
    if tools:
        right += calls == [call["function"] for call in answer.get("tool_calls", [])]
    else:
        right += message.content == answer.get("content")
    tokens += reply.usage.completion_tokens
    print(question[-1]["content"], "->", calls or repr(message.content))
if "tools" in records[0]:
    print(f"{right} of {len(records)} answers make exactly the right calls")
elif "messages" in records[0]:
    print(f"{right} of {len(records)} answers are exactly right")
print(f"an answer has {tokens / len(records):.0f} tokens on average")
