"""The chat page in headless Chromium, on a real server. `check-server` installs what it needs."""

import argparse
import json
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright
from serving import SMOLLM2

KEY = "open-sesame"
# An endless answer takes seconds to fill this, so a stop comes well before its end.
CONTEXT = 1024
QUESTION = "What is the capital of France?"
ENDLESS = "Write a very long story about a dragon."
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>'
MARKDOWN = f"""### Steps

1. **Open** the file
2. Run `make`

| Name | Size |
|---|--:|
| a | 1 |

``` python title="x"
print("<b>")
```

````
```
````

{MARKUP} ![picture](https://example.org/a.png) [bad](javascript:alert(1)) {"a" * 200}"""
SCREENS = {"wide": {"width": 1100, "height": 760}, "phone": {"width": 360, "height": 740}}
COMPLETIONS = "**/v1/chat/completions"
AT_END = "() => { const s = document.querySelector('main'); return s.scrollHeight - s.scrollTop - s.clientHeight < 2 }"


class Server:
    """A server that can be killed and started again at one address."""

    def __init__(self, binary: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.command = [binary, "serve", SMOLLM2, "--device", "cpu", "--port", str(port), "--api-key", KEY, "--json"]
        self.start()

    def start(self, context: int = CONTEXT, name: str = SMOLLM2) -> None:
        self.process = subprocess.Popen([*self.command, "--context", str(context), "--name", name], stdout=subprocess.PIPE)
        assert self.process.stdout and self.process.stdout.readline()

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()


class Chat:
    """A person at the page."""

    def __init__(self, page: Page, screenshots: Path | None) -> None:
        self.page, self.screenshots = page, screenshots
        self.box, self.last = page.get_by_label("Message", exact=True), page.locator(".assistant").last

    def button(self, name: str) -> Any:
        return self.page.get_by_role("button", name=name, exact=True).last

    def press(self, name: str) -> Any:
        """Returns the request that the page makes for it."""
        with self.page.expect_request(COMPLETIONS) as sent:
            self.button(name).click()
        return sent.value.post_data_json

    def send(self, message: str) -> Any:
        self.box.fill(message)
        return self.press("Send")

    def wait(self) -> None:
        expect(self.last).to_have_attribute("aria-busy", "false")

    def script(self, *events: object, status: int = 200, body: str | None = None) -> None:
        """No model writes a given text on demand, so the next answer is put in the server's place."""
        stream = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
        self.page.route(COMPLETIONS, lambda route: route.fulfill(status=status, body=body or stream), times=1)

    def exchange(self, message: str, answer: str) -> Any:
        self.script(delta(content=answer), "[DONE]")
        request = self.send(message)
        self.wait()
        return request

    def look(self, name: str) -> None:
        """At every size and in both themes, nothing may stick out sideways."""
        backgrounds = set()
        for screen, size in reversed(SCREENS.items()):
            self.page.set_viewport_size(size)
            for theme in ["light", "dark"]:
                self.page.emulate_media(color_scheme=theme)
                backgrounds.add(self.page.evaluate("getComputedStyle(document.body).backgroundColor"))
                assert self.page.evaluate(
                    "[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= e.clientWidth)"
                )
                if self.screenshots:
                    self.page.screenshot(path=self.screenshots / f"{name}-{screen}-{theme}.png", animations="disabled")
        assert len(backgrounds) == 2


def delta(**fields: str) -> object:
    return {"choices": [{"delta": fields}]}


def contents(request: Any) -> list[str]:
    return [message["content"] for message in request["messages"]]


@contextmanager
def visit(browser: Browser, url: str, screenshots: Path | None, **device: Any) -> Iterator[Chat]:
    """A first visit, on which the page must raise no error and load nothing from elsewhere."""
    requested: list[str] = []
    problems: list[str] = []
    with browser.new_context(permissions=["clipboard-read"], **device) as context:
        page = context.new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda line: problems.append(line.text))
        page.goto(url)
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_value(SMOLLM2)
        yield Chat(page, screenshots)
    assert all(address.startswith(f"{url}/") for address in requested), requested
    assert all(problem.startswith("Failed to load resource") for problem in problems), problems


def check_key(chat: Chat, _: Server) -> None:
    page = chat.page
    page.evaluate("sessionStorage.apiKey = 'wrong'")
    page.reload()
    expect(page.get_by_text("That key is wrong")).to_be_visible()
    chat.look("key")
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_have_text("This server needs its key.")


def check_real_answers(chat: Chat, server: Server) -> None:
    page = chat.page
    chat.look("empty")
    chat.button("Settings").click()
    page.get_by_label("Temperature").first.fill("0")
    chat.look("settings")
    page.keyboard.press("Escape")
    chat.box.fill(QUESTION)
    chat.button("Send").dblclick()
    chat.wait()
    expect(chat.last).to_contain_text("Paris")
    expect(chat.last.locator(".stats")).to_have_text(re.compile(r"^\d+ tokens · [\d.]+ tokens/s$"))
    expect(chat.box).to_be_focused()

    # While an answer comes, a selection in it stays, the page follows its end, and Escape stops it.
    page.set_viewport_size({"width": 360, "height": 400})
    assert contents(chat.send(ENDLESS)) == [QUESTION, page.locator(".assistant > .text").first.inner_text(), ENDLESS]
    expect(chat.last).to_contain_text("dragon")
    chat.box.fill("1\n2\n3\n4")
    chat.last.locator("> .text p").first.evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 4)")
    expect(chat.last.locator(".stats")).to_have_text(re.compile(r"^\d{3} tokens"))
    page.keyboard.press("Escape")
    expect(chat.last.locator(".stats")).to_contain_text("stopped")
    assert page.evaluate("getSelection().toString().length") == 4
    deadline = time.monotonic() + 30
    while page.request.get(f"{server.url}/health", headers={"Authorization": f"Bearer {KEY}"}).json()["running"]:
        assert time.monotonic() < deadline, "the server went on after Stop"
    assert page.evaluate(AT_END)

    # A server that dies in mid-answer leaves a turn that is marked, and that can be retried on another server.
    chat.press("Regenerate")
    expect(chat.last.locator(".stats")).to_have_text(re.compile(r"^\d\d tokens"))
    server.kill()
    expect(chat.last.get_by_role("alert")).to_have_text("The answer broke off.")
    chat.button("Retry").click()
    expect(chat.last.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(chat.box).to_have_value("1\n2\n3\n4")
    server.start(context=256, name="other")
    chat.script(delta(content="Once."), "[DONE]")
    assert chat.press("Retry")["model"] == "other"
    expect(page.locator("#model")).to_have_value("other")
    chat.wait()

    # Old turns go, to leave room for the answer. A message that cannot fit at all stays to be edited.
    assert contents(chat.exchange("a " * 160, "Yes.")) == ["a " * 160]
    expect(page.locator(".notice").last).to_contain_text("no longer sees the 2 oldest turns")
    chat.send("a " * 300)
    expect(chat.last.get_by_role("alert")).to_contain_text("too long for the model")
    chat.look("error")
    server.kill()
    server.start()
    assert len(contents(chat.exchange("b", "Yes."))) == 7


def check_markdown(chat: Chat, _: Server) -> None:
    page = chat.page
    chat.script(delta(reasoning_content="First, *think*."), delta(content=MARKDOWN), "[DONE]")
    chat.send(MARKUP)
    chat.wait()
    shown = chat.last.locator("> .text")
    expect(shown.locator("h3, ol strong, li code, td.align-right")).to_have_text(["Steps", "Open", "make", "1"])
    expect(shown.locator("pre")).to_have_text(['print("<b>")', "```"])
    expect(shown.locator("a")).to_have_text(["picture"])
    expect(shown).to_contain_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator("#log :is(img, script, b)")).to_have_count(0)
    expect(page.locator(".reasoning em")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning em")).to_be_visible()
    for button, text in [(shown.get_by_role("button").first, 'print("<b>")'), (chat.button("Copy"), MARKDOWN)]:
        button.click()
        assert page.evaluate("navigator.clipboard.readText()") == text
    chat.look("markdown")


def check_failures(chat: Chat, _: Server) -> None:
    """No failed turn is lost, and none goes to the model."""
    busy = json.dumps({"error": {"message": "the queue is full"}})
    for status, body, words in [(429, busy, "busy"), (503, busy, "cannot answer now"), (502, '{"detail": 1}', "error 502")]:
        chat.script(status=status, body=body)
        assert contents(chat.send(words)) == [words]
        expect(chat.last.get_by_role("alert")).to_contain_text(words)
    chat.script(delta(content="Half"), {"error": {"message": "the logits are not finite"}})
    chat.send("mid-stream")
    expect(chat.last).to_contain_text("HalfThe answer broke off: the logits are not finite.")
    chat.page.route(COMPLETIONS, lambda _: None, times=1)
    chat.send("hung")
    expect(chat.last).to_contain_text("Waiting for the server")
    chat.button("Stop").click()
    assert contents(chat.exchange("last", "Yes.")) == ["last"]
    expect(chat.page.locator(".user")).to_have_count(6)

    chat.script(status=429, body=busy)
    chat.press("Regenerate")
    expect(chat.last).to_contain_text("Yes.The server is busy")


def check_conversations(chat: Chat, _: Server) -> None:
    page, questions = chat.page, chat.page.locator(".user")
    chat.button("Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").first.fill("0")
    page.keyboard.press("Escape")
    chat.exchange("one", "1")
    chat.exchange("two", "2")
    chat.box.fill("a draft")
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").first.fill("uno")
    page.reload()
    expect(chat.box).to_have_value("a draft")

    # Editing an early message starts a copy, so the later ones are not lost.
    chat.script(delta(content="1"), "[DONE]")
    request = chat.press("Send edit")
    assert (contents(request), request["temperature"]) == (["Be brief.", "uno"], 0)
    chat.button("Settings").click()
    chat.button("Reset").click()
    page.keyboard.press("Escape")
    assert "temperature" not in chat.exchange("dos", "2")
    chat.send(ENDLESS)
    expect(chat.last.locator(".stats")).to_contain_text("tokens")
    page.reload()
    expect(chat.last.get_by_role("alert")).to_have_text("The answer broke off.")

    chat.button("New chat").click()
    expect(questions).to_have_count(0)
    chat.button("Chats").click()
    chat.look("chats")
    page.once("dialog", lambda dialog: dialog.accept())
    chat.button("Delete uno").click()
    chat.button("one").click()
    expect(questions).to_have_text(["one", "two"])
    expect(chat.box).to_have_value("a draft")
    assert "uno" not in page.evaluate("JSON.stringify(localStorage)")


def check_two_tabs(chat: Chat, server: Server) -> None:
    """What is typed in one tab survives the saves of another that is answering the same chat."""
    chat.page.route(COMPLETIONS, lambda _: None, times=1)
    chat.send("one")
    other = Chat(chat.page.context.new_page(), None)
    other.page.add_init_script(f"sessionStorage.apiKey = '{KEY}'")
    other.page.goto(server.url)
    expect(other.last).to_contain_text("Another tab")
    other.exchange("two", "2")
    other.box.fill("a draft")
    chat.button("Stop").click()
    chat.wait()
    other.page.reload()
    expect(other.page.locator(".user")).to_have_text(["one", "two"])
    expect(other.box).to_have_value("a draft")


def check_picker(chat: Chat, _: Server) -> None:
    models = [{"id": name, "context_length": CONTEXT, "type": kind} for name, kind in [("a", ""), ("b", ""), ("c", "embedding")]]
    chat.page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    chat.page.reload()
    expect(chat.page.get_by_role("option")).to_have_text(["a", "b"])
    chat.page.get_by_label("Model").select_option("b")
    assert chat.exchange("one", "1")["model"] == "b"


def check_phone(chat: Chat, _: Server) -> None:
    chat.exchange("one", "1")
    plus = chat.button("New chat").bounding_box()
    chat.button("Settings").tap()
    chat.page.touchscreen.tap(plus["x"] + 10, plus["y"] + 10)
    expect(chat.page.get_by_role("dialog")).to_be_hidden()
    expect(chat.page.locator(".user")).to_have_text("one")
    chat.box.press_sequentially("a\nb")
    expect(chat.box).to_have_value("a\nb")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("binary")
    parser.add_argument("--chromium", required=True)
    parser.add_argument("--screenshots", type=Path)
    args = parser.parse_args()

    server = Server(args.binary)
    try:
        with sync_playwright() as playwright:
            expect.set_options(timeout=60_000)
            flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
            browser = playwright.chromium.launch(executable_path=args.chromium, args=flags)
            for check in [
                check_key,
                check_markdown,
                check_failures,
                check_two_tabs,
                check_picker,
                check_phone,
                check_conversations,
                check_real_answers,
            ]:
                phone = {"viewport": SCREENS["phone"], "is_mobile": True, "has_touch": True} if check is check_phone else {}
                with visit(browser, server.url, args.screenshots, **phone) as chat:
                    check(chat, server)
                print("ok: the page's", check.__name__.removeprefix("check_").replace("_", " "), flush=True)
    finally:
        server.kill()


if __name__ == "__main__":
    main()
