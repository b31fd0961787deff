"""The timings of `time-server`."""

import argparse
import json
import secrets
import subprocess
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from statistics import median
from typing import Any

from serving import SMOLLM2, serving

KEY = secrets.token_hex()
PROMPT = "Write a long story about a dragon."
NEW_TOKENS = 256
CHAT_TOKENS = 2000
PASSAGE = (
    "The harbour office opens at seven and closes when the last ferry has tied up. Boats under ten metres may use the "
    "east pier for two nights without charge, provided that the owner leaves a telephone number with the warden. Fresh "
    "water is drawn from the tap behind the net loft, and fuel is sold on weekdays only. In a northerly gale all visitors "
    "must move to the inner basin, where the lock keeper will show them to a berth and lend them spare fenders."
)


@dataclass
class Answer:
    text: str
    usage: Any
    first_token_s: float
    decode_tok_s: float


def ask(url: str, turns: list[str], tokens: int) -> Answer:
    """Streams a greedy answer of exactly this many tokens."""
    messages = [{"role": ["user", "assistant"][index % 2], "content": turn} for index, turn in enumerate(turns)]
    body = {"messages": messages, "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    # The role comes before the first token, and the usage after the last.
    times, (_, *chunks, last) = [at for at, _ in lines[1:-1]], [json.loads(line.removeprefix(b"data: ")) for _, line in lines]
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    return Answer(text, last["usage"], times[0] - start, (tokens - 1) / max(times[-1] - times[0], 1e-9))


def run(binary: str, model: list[str], prompt: str, *flags: object) -> Any:
    command = [binary, "run", *model, "--chat", "-i", prompt, "-t", "0", "--json", "-n", str(NEW_TOKENS), *map(str, flags)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def time_speculation(binary: str, model: list[str], repeat: int) -> None:
    for name, prompt in [("quotes its prompt", f"Repeat this text word for word: {PASSAGE}"), ("does not", PROMPT)]:
        pairs = [[run(binary, model, prompt, *flags) for flags in [[], ["--no-speculate"]]] for _ in range(repeat)]
        on, off = (median(pair[side]["decode_tok_s"] for pair in pairs) for side in [0, 1])
        print(f"an answer that {name}: {on:.1f} tok/s with speculation, {off:.1f} without, {on / off:.2f} times")


def time_stream(binary: str, model: list[str], url: str, repeat: int) -> None:
    alone, served = [], []
    for _ in range(repeat):
        alone.append(run(binary, model, PROMPT, "--ignore-eos")["decode_tok_s"])
        served.append(ask(url, [PROMPT], NEW_TOKENS).decode_tok_s)
    ratio = median(served) / median(alone)
    print(f"one stream of {NEW_TOKENS} tokens: run {median(alone):.1f} tok/s, server {median(served):.1f} tok/s, {ratio:.1%}")


def time_turns(url: str, repeat: int) -> None:
    def notes(count: int) -> str:
        """Its random start keeps it out of the cache."""
        return f"Log {secrets.token_hex(4)}. " + "The ship sailed on through the night. " * count

    few, more = (ask(url, [notes(count)], 1).usage["prompt_tokens"] for count in [1, 21])
    count = 1 + 20 * (CHAT_TOKENS - few) // (more - few)
    firsts, seconds = [], []
    for _ in range(repeat):
        turns = [notes(count) + "What happened?"]
        firsts.append(ask(url, turns, 16))
        seconds.append(ask(url, [*turns, firsts[-1].text, "And then?"], 1))
    first, second = (median(answer.first_token_s for answer in answers) for answers in [firsts, seconds])
    for name, wait, usage in [("first", first, firsts[-1].usage), ("second", second, seconds[-1].usage)]:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        print(f"{name} turn, {usage['prompt_tokens']} tokens with {cached} cached: first token after {wait * 1000:.0f} ms")
    print(f"the second turn starts {first / second:.1f} times sooner")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("binary")
    parser.add_argument("--repeat", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("model", nargs="*", default=[SMOLLM2])
    args = parser.parse_intermixed_args()
    with serving(args.binary, args.model, KEY) as url:
        ask(url, [PROMPT], 2)
        time_stream(args.binary, args.model, url, args.repeat)
        time_turns(url, args.repeat)
    time_speculation(args.binary, args.model, args.repeat)


if __name__ == "__main__":
    main()
