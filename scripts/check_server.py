"""The checks of `check-server`, which installs what they need."""

import argparse
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import openai
import pexpect
import pydantic
from check_agents import check_agents
from playwright.sync_api import Page, expect, sync_playwright
from serving import SMOLLM2, serving

KEY = "open-sesame"
# An endless answer takes seconds to fill this, so a stop comes well before its end.
CONTEXT = 1024
MODEL = [SMOLLM2, "--device", "cpu", "--math", "exact", "--context", str(CONTEXT)]
QUESTION = "What is the capital of France?"
ENDLESS = "Write a very long story about a dragon."
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'
SCREENS = {"wide": {"width": 1100, "height": 760}, "phone": {"width": 360, "height": 740}}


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


def send(page: Page, message: str) -> Any:
    """Types a message, and returns the body that the page sends for it."""
    page.get_by_label("Message", exact=True).fill(message)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def check_page(page: Page, url: str, answer: str, screenshots: Path | None) -> None:
    def look(name: str) -> None:
        """At every size and in both themes, nothing may stick out sideways."""
        backgrounds = set()
        for screen, size in SCREENS.items():
            page.set_viewport_size(size)
            for theme in ["light", "dark"]:
                page.emulate_media(color_scheme=theme)
                backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
                assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= e.clientWidth)")
                if screenshots:
                    page.screenshot(path=screenshots / f"{name}-{screen}-{theme}.png", animations="disabled")
        assert len(backgrounds) == 2

    requested: list[str] = []
    problems: list[str] = []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda line: problems.append(line.text))
    page.goto(url)
    for key, hint in [("wrong", "This tab remembers"), (KEY, "That key is wrong")]:
        expect(page.get_by_role("dialog")).to_contain_text(hint)
        page.get_by_label("API key").fill(key)
        look("key")
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text(SMOLLM2)
    page.reload()
    expect(page.locator("#model")).to_have_text(SMOLLM2)
    expect(page.get_by_role("dialog")).to_be_hidden()
    look("empty")

    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    look("settings")
    page.keyboard.press("Escape")
    send(page, QUESTION)
    last = page.locator(".assistant").last
    expect(last).to_have_attribute("aria-busy", "false")
    expect(last.locator(".text")).to_have_text(answer)
    expect(last.locator(".stats")).to_have_text(re.compile(r"^\d+ tokens · [\d.]+ tokens/s$"))

    # Text shows while the answer is still coming, and Stop keeps it.
    assert send(page, ENDLESS)["messages"] == [user(QUESTION), {"role": "assistant", "content": answer}, user(ENDLESS)]
    expect(last.locator(".text")).to_contain_text("dragon")
    page.get_by_role("button", name="Stop").click()
    expect(last.locator(".stats")).to_contain_text("stopped")
    health = partial(page.request.get, f"{url}/health", headers={"Authorization": f"Bearer {KEY}"})
    deadline = time.monotonic() + 30
    while health().json()["running"]:
        assert time.monotonic() < deadline, "the server went on after Stop"
    look("chat")

    send(page, "a " * CONTEXT)
    expect(page.get_by_role("alert")).to_contain_text(f"the context holds {CONTEXT}")
    look("error")
    send(page, "a " * (CONTEXT - 46) + QUESTION)
    expect(page.locator(".notice")).to_contain_text("no longer sees the 2 oldest turns")
    expect(last).to_have_attribute("aria-busy", "false")
    assert send(page, ENDLESS)["messages"] == [user(ENDLESS)]

    # No model writes markup on demand, so this one answer is put in the server's place.
    page.get_by_role("button", name="New chat").click()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.keyboard.press("Escape")
    chunk = {"choices": [{"delta": {"content": f"{MARKUP}\n```html\n{MARKUP * 2}\n```\n{'a' * 200}"}}]}
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"))
    body = send(page, MARKUP)
    assert (body["messages"], body["temperature"]) == ([{"role": "system", "content": "Be brief."}, user(MARKUP)], 0)
    expect(page.locator(".user, .text > *")).to_have_text([MARKUP, MARKUP, MARKUP * 2, "a" * 200])
    expect(page.locator("#log :is(img, script, b)")).to_have_count(0)
    look("markup")

    assert all(address.startswith(f"{url}/") for address in requested), requested
    assert all(re.search("status of 40[01]", problem) for problem in problems), problems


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
    parser.add_argument("--chromium", required=True)
    parser.add_argument("--screenshots", type=Path)
    args = parser.parse_args()

    run = [args.binary, "run", *MODEL, "--chat", "-t", "0", "-i", QUESTION, "--json"]
    expected = json.loads(subprocess.check_output(run))
    assert "Paris" in expected["text"], expected
    with serving(args.binary, MODEL, KEY) as url:
        # Strict validation holds every reply to the client's own types.
        with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
            check_chat_endpoint(client, expected)
            check_other_endpoints(client)
            check_agents(client, url, KEY)
        print("ok: the openai and anthropic clients", flush=True)
        with sync_playwright() as playwright:
            expect.set_options(timeout=60_000)
            browser = playwright.chromium.launch(executable_path=args.chromium, args=["--disable-gpu", "--disable-quic"])
            check_page(browser.new_page(), url, expected["text"], args.screenshots)
        print("ok: the page", flush=True)
    check_terminal(args.binary, expected["text"])
    print("ok: the terminal chat")


if __name__ == "__main__":
    main()
