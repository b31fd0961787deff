"""The checks of `check-server`, which installs what they need."""

import argparse
import json
import os
import signal
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import openai
import pexpect
import pydantic
from check_agents import check_agents
from serving import SMOLLM2, serving

KEY = "open-sesame"
# An endless answer takes seconds to fill this, so a stop comes well before its end.
CONTEXT = 1024
MODEL = [SMOLLM2, "--device", "cpu", "--math", "exact", "--context", str(CONTEXT)]
QUESTION = "What is the capital of France?"
ENDLESS = "Write a very long story about a dragon."


def user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def assert_raises(kind: Any, words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except kind as error:
        assert words in f"{error.code} {error}", error
    else:
        raise AssertionError(f"no {kind.__name__} about {words}")


def check_chat_endpoint(client: Any, expected: dict[str, Any]) -> None:
    ask = partial(client.chat.completions.create, model=SMOLLM2, temperature=0)
    reply = ask(messages=[user(QUESTION)], logprobs=True, top_logprobs=2)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected["text"], "stop"), reply
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(expected["prompt_ids"]), len(expected["ids"]))
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == expected["text"]
    for token, logprob in zip(choice.logprobs.content, expected["logprobs"]):
        best, second = token.top_logprobs
        assert abs(token.logprob - logprob) < 1e-3 and best.token == token.token and second.logprob < best.logprob

    *chunks, last = ask(messages=[user(QUESTION)], stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected["text"]
    assert not last.choices and last.usage.total_tokens == reply.usage.total_tokens

    # The client's own message goes back as it came, and the earlier turn is in the cache.
    second = ask(messages=[user(QUESTION), choice.message, user("And of Italy?")], max_completion_tokens=12)
    assert "Rome" in second.choices[0].message.content, second
    assert second.usage.prompt_tokens_details.cached_tokens >= reply.usage.total_tokens - 16, second.usage

    with client.chat.completions.stream(model=SMOLLM2, messages=[user(QUESTION)], temperature=0, stop="France is", n=2) as stream:
        texts = [choice.message.content for choice in stream.get_final_completion().choices]
    assert texts == [expected["text"].split("France is")[0]] * 2 != [expected["text"]] * 2, texts

    city = pydantic.create_model("City", name=(str, pydantic.Field(max_length=12)), in_europe=(bool, ...))
    parsed = client.chat.completions.parse(model=SMOLLM2, messages=[user(QUESTION)], temperature=0, response_format=city)
    assert isinstance(parsed.choices[0].message.parsed, city), parsed
    assert ask(messages=[user(QUESTION), parsed.choices[0].message, user("And of Italy?")], max_tokens=1).usage.completion_tokens

    assert_raises(openai.BadRequestError, "context_length_exceeded", lambda: ask(messages=[user("a " * CONTEXT)]))


def check_other_endpoints(client: Any) -> None:
    complete = partial(client.completions.create, model=SMOLLM2, prompt="Monday, Tuesday,", temperature=0, max_tokens=4)
    [choice] = complete(logprobs=1).choices
    assert (choice.text, choice.finish_reason) == (" Wednesday, Thursday,", "length"), choice
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" Wednesday", ",", " Thursday", ","], [0, 10, 11, 20])
    # The client's type for these chunks has no room for the null `finish_reason` that OpenAI sends too.
    with openai.OpenAI(base_url=client.base_url, api_key=KEY) as lenient:
        chunks = [chunk.choices[0] for chunk in lenient.completions.create(**complete.keywords, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOLLM2).id] == [SMOLLM2]
    assert_raises(openai.AuthenticationError, "API key", client.with_options(api_key="wrong").models.list)


def check_embeddings(binary: str) -> None:
    """The client asks for base64, and decodes it. The expected vectors are those of sentence-transformers."""
    folder = Path(__file__).parent.parent / "tests" / "fixtures" / "embed-bert"
    case = json.loads((folder / "embeddings.json").read_text())
    with serving(binary, [str(folder), "--device", "cpu", "--math", "exact"], KEY) as url:
        reply = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).embeddings.create(model="any", input=case["texts"][:3])
    for item, expected in zip(reply.data, case["folder"][:3], strict=True):
        assert max(abs(a - b) for a, b in zip(item.embedding, expected, strict=True)) < 1e-4, item


def check_terminal(binary: str, answer: str) -> None:
    arguments = ["chat", *MODEL, "-t", "0"]
    with pexpect.spawn(binary, arguments, env=os.environ | {"TERM": "xterm"}, encoding="utf-8", timeout=60) as chat:

        def type_at_prompt(keys: str) -> None:
            chat.expect_exact("> ")
            chat.send(keys)

        type_at_prompt(QUESTION[1:] + "\x01" + QUESTION[0] + "\r")  # Ctrl-A goes back to the start of the line.
        chat.expect_exact(answer)
        type_at_prompt(ENDLESS + "\r")
        chat.expect_exact("Once")
        chat.sendintr()
        chat.expect_exact("; stopped")
        type_at_prompt("\x1b[A\x1b[A\r")  # Up, twice.
        chat.expect_exact(QUESTION)
        chat.expect_exact("Paris")
        chat.kill(signal.SIGTERM)
        chat.expect(pexpect.EOF)
    assert chat.signalstatus == signal.SIGTERM


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("binary")
    args = parser.parse_args()

    run = [args.binary, "run", *MODEL, "--chat", "-t", "0", "-i", QUESTION, "--json"]
    expected = json.loads(subprocess.check_output(run))
    assert "Paris" in expected["text"], expected
    # Strict validation holds every reply to the client's own types.
    connect = partial(openai.OpenAI, api_key=KEY, max_retries=0, _strict_response_validation=True)
    with serving(args.binary, MODEL, KEY) as url, connect(base_url=f"{url}/v1") as client:
        check_chat_endpoint(client, expected)
        check_other_endpoints(client)
        check_agents(client, url, KEY)
    check_embeddings(args.binary)
    print("ok: the openai and anthropic clients", flush=True)
    check_terminal(args.binary, expected["text"])
    print("ok: the terminal chat")


if __name__ == "__main__":
    main()
