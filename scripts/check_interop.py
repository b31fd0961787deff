"""The checks of `check-interop`, which installs what they need."""

import argparse
import http.client
import json
import math
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Monday, Tuesday, Wednesday,", "1, 2, 3, 4, 5, 6,"]
AWKWARD = "  two  spaces\n\n\ttab 12345 naïve 你好 🦀 it's <|endoftext|> end "
# The two programs may part ways at the first step where the best logit leads by less than this.
# The lead is measured in PyTorch: llama.cpp rounds activations, which can turn a near tie into a clear lead.
MARGINS = {"f16": 0.02, "q8": 0.3}
WINDOW = 512
# The fixtures that llama.cpp cannot check, and why.
NOT_IN_LLAMA_CPP = {
    "gpt_weights": "its vocabulary has no room for a tokenizer",
    "hf-mistral": "it ignores the window",
    "hf-phi3": "it ignores the window",
    "hf-qwen35": "it needs key and value heads of one size",
    "hf-qwen35-moe": "it needs key and value heads of one size",
}


class UnknownFamilyError(Exception):
    """llama.cpp does not have a file's architecture."""


class Server(http.client.HTTPConnection):
    """A llama-server on a Unix socket."""

    def __init__(self, path: Path) -> None:
        super().__init__("localhost")
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(str(self.path))

    def call(self, route: str, **body: object) -> Any:
        try:
            self.request("POST", route, json.dumps(body))
            response = self.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise ConnectionError(response.read().decode())
            return json.load(response)
        finally:
            self.close()

    def tokenize(self, text: str) -> list[int]:
        return list(self.call("/tokenize", content=text)["tokens"])

    def greedy(self, ids: list[int], count: int) -> list[int]:
        answer = self.call("/completion", prompt=ids, n_predict=count, temperature=0, return_tokens=True, cache_prompt=False)
        return list(answer["tokens"])


@dataclass
class Checks:
    binary: Path
    llama: Path
    text: Path
    windows: int
    work: Path
    cases: list[str]
    failures: int = 0

    def report(self, passed: bool, what: str) -> None:
        self.failures += not passed
        print("ok  " if passed else "FAIL", what, flush=True)

    def shadelm(self, *arguments: object) -> Any:
        return json.loads(output(self.binary, *arguments, "--json", "--device", "cpu").stdout)

    def convert(self, model: object, name: str, *flags: object) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        self.shadelm("convert", model, self.work / name, "--force", *flags)
        return self.work / name

    def run(self, model: object, *flags: object) -> Any:
        return self.shadelm("run", model, "--math", "exact", "-t", 0, "--logits", *flags)

    @contextmanager
    def serve(self, model: Path) -> Iterator[Server]:
        server, log = Server(self.work / "llama.sock"), self.work / "llama.log"
        server.path.unlink(missing_ok=True)
        flags = ["--host", str(server.path), "--ctx-size", "256", "--parallel", "1", "--flash-attn", "off"]
        with log.open("w") as out:
            process = subprocess.Popen([self.llama / "llama-server", "-m", model, *flags], stdout=out, stderr=out)
        try:
            while True:
                try:
                    server.tokenize("")
                    break
                except OSError:
                    if process.poll() is not None:
                        if "unknown model architecture" in log.read_text():
                            raise UnknownFamilyError from None
                        sys.exit(f"llama.cpp cannot load {model}:\n{log.read_text()[-2000:]}")
                    time.sleep(0.2)
            yield server
        finally:
            process.kill()
            process.wait()

    def families_in_llama_cpp(self) -> None:
        # llama-server needs a tokenizer, and the fixtures have room for only a small one.
        tokenizer = self.work / "letters.json"
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        vocab = {letter: index for index, letter in enumerate([*map(chr, range(33, 127)), "Ċ", "Ġ", "ab"])}
        bpe = {"type": "BPE", "vocab": vocab, "merges": ["a b"]}
        tokenizer.write_text(json.dumps({"pre_tokenizer": byte_level, "decoder": byte_level, "model": bpe}))
        for case in [case for case in self.cases if case not in NOT_IN_LLAMA_CPP]:
            model, expected = fixture(case)
            # A GGUF case goes through a folder, so that its tensors are rearranged both ways.
            source = self.convert(model, "folder") if case.startswith("gguf") else model
            if "gpt-oss" in case:
                source, expected = self.with_truncated_yarn(model, expected)
            try:
                with self.serve(self.convert(source, "tiny.gguf", "-z", tokenizer, "--weights", "f32")) as server:
                    ids = server.greedy(expected["prompt_ids"], len(expected["ids"]))
            except UnknownFamilyError:
                print("skip", f"{case} as GGUF: this llama.cpp is older than the family", flush=True)
                continue
            # An end token cuts the run short.
            self.report(ids != [] and ids == expected["ids"][: len(ids)], f"{case} as GGUF: {len(ids)} expected ids in llama.cpp")

    def with_truncated_yarn(self, model: Path, expected: Any) -> tuple[Path, Any]:
        """llama.cpp rounds the ends of YaRN's ramp whatever the file says. At a fixture's sizes, that changes the ids."""
        folder = self.convert(model, "folder", "--weights", "f32")
        config = json.loads((folder / "config.json").read_text())
        config["rope_scaling"]["truncate"] = True
        (folder / "config.json").write_text(json.dumps(config))
        return folder, self.run(folder, "-n", len(expected["ids"]), "--ignore-eos", "--ids", expected["prompt_ids"])

    def fixtures_in_transformers(self) -> None:
        for case in [case for case in self.cases if "openelm" not in case]:
            model, expected = fixture(case)
            error = distance(logits(load(self.convert(model, case)), expected["prompt_ids"])[-1], expected["last_logits"])
            self.report(error < 1e-3, f"{case} as a folder: logits in transformers are off by {error:.1e}")

    def adapters_in_peft(self) -> None:
        # transformers has no OpenELM, and needs further packages for quantized folders.
        for case in [case for case in self.cases if not re.search("openelm|fp8|mxfp4", case)]:
            (model, expected), adapter = fixture(case), self.work / f"{case}-adapter"
            ids, recipe = expected["prompt_ids"], ["--lora", 4, "--lr", 0.01, "--steps", 3, "--batch", 1, "--seq", 4]
            (shard := self.work / "prompt.bin").write_bytes(struct.pack(f"<{len(ids)}i", *ids))
            output(self.binary, "train", model, "--device", "cpu", "--data", shard, "--out", adapter, *recipe)
            ours = self.run(model, "--adapter", adapter, "-n", 1, "--ids", ids)["last_logits"]
            # A published folder is loaded as it is, with its other towers.
            base = load_whole(model) if case.startswith("hf-") else load(self.convert(model, f"{case}-base", "--weights", "f32"))
            theirs = peft.PeftModel.from_pretrained(base, adapter)
            error, change = (
                distance(logits(theirs, ids)[-1], ours),
                distance(torch.tensor(ours), expected["last_logits"]),
            )
            self.report(error < 1e-3 < change, f"{case}: an adapter moves logits by {change:.2f}; PEFT's are off by {error:.1e}")

    def in_llama_cpp(self, model: str, weights: str) -> Path:
        file = self.convert(model, f"{weights}.gguf", "--weights", weights)
        with self.serve(file) as server:
            for text in [AWKWARD, self.text.read_text()[:20_000]]:
                ids = self.shadelm("tokenize", model, "-i", text)["ids"]
                self.report(server.tokenize(text) == ids, f"{model} {weights}: the same {len(ids)} tokens in llama.cpp")
            runs = [self.run(file, "-n", 32, "-i", prompt) for prompt in PROMPTS]
            if "Instruct" in model:
                question = "Name three colours."
                runs.append(self.run(file, "-n", 32, "--chat", "-i", question))
                prompt = server.call("/apply-template", messages=[{"role": "user", "content": question}])["prompt"]
                self.report(server.tokenize(prompt) == runs[-1]["prompt_ids"], f"{model} {weights}: the same chat prompt")
            exact = load(self.convert(file, "folder"))
            for run in runs:
                ids = server.greedy(run["prompt_ids"], len(run["ids"]))
                best = logits(exact, run["prompt_ids"] + run["ids"][:-1])[-len(run["ids"]) :].topk(2).values
                margins = (best[:, 0] - best[:, 1]).tolist()
                firm = next((step for step, margin in enumerate(margins) if margin < MARGINS[weights]), len(run["ids"]))
                same = next((step for step, (a, b) in enumerate(zip(ids, run["ids"], strict=False)) if a != b), len(ids))
                self.report(same >= firm, f"{model} {weights}: {same} greedy ids agree, and {firm} must")
        return file

    def requantized(self, model: str, f16: Path) -> None:
        file, shard = self.work / "q4_k_m.gguf", self.work / "window.bin"
        output(self.llama / "llama-quantize", f16, file, "Q4_K_M")
        log = output(self.llama / "llama-perplexity", "-m", file, "-f", self.text, "-c", WINDOW, "--chunks", self.windows)
        theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.stdout + log.stderr)[0])

        # llama.cpp scores the second half of each window: the loss of the whole, less that of its first half.
        ids, total = self.shadelm("tokenize", file, "--data", self.text)["ids"], 0.0
        for start in range(0, self.windows * WINDOW, WINDOW):
            shard.write_bytes(struct.pack(f"<{WINDOW}i", *ids[start : start + WINDOW]))
            for sign, length in [(1, WINDOW - 1), (-1, WINDOW // 2)]:
                total += sign * length * self.shadelm("eval", file, "--data", shard, "--seq", length, "--windows", 1)["loss"]
        ours = math.exp(total / (self.windows * (WINDOW // 2 - 1)))
        self.report(abs(ours / theirs - 1) < 0.01, f"{model} Q4_K_M: perplexity {ours:.3f} here, {theirs:.3f} in llama.cpp")

    def in_transformers(self, model: str, source: object, what: str) -> None:
        folder, ours = self.convert(source, "folder"), self.run(source, "-n", 1, "-i", AWKWARD)
        error = distance(logits(load(folder), ours["prompt_ids"])[-1], ours["last_logits"])
        self.report(error < 2e-3, f"{model} {what} as a folder: logits in transformers are off by {error:.1e}")
        ids = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(AWKWARD)["input_ids"]
        self.report(ids == ours["prompt_ids"], f"{model} {what} as a folder: the same tokens in transformers")


def output(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def fixture(case: str) -> tuple[Path, Any]:
    expected = json.loads((FIXTURES / case / "expected.json").read_text())
    return FIXTURES / case / expected["model"], expected


def load(folder: Path) -> Any:
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(loading.values()):
        sys.exit(f"transformers did not take the tensors of {folder} as they are: {loading}")
    return model


def load_whole(folder: Path) -> Any:
    """As PEFT's users load a model: as a causal language model, if transformers has that class for it."""
    is_causal = type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32)


def logits(model: Any, ids: list[int]) -> torch.Tensor:
    """A row for each position."""
    with torch.no_grad():
        return torch.as_tensor(model(input_ids=torch.tensor([ids])).logits[0])


def distance(found: torch.Tensor, expected: list[float]) -> float:
    """NaN if either side has one."""
    return float((found - torch.tensor(expected)).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(prog="check-interop")
    parser.add_argument("shadelm", type=Path, help="the binary to check")
    parser.add_argument("--llama", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--text", type=Path, default=ROOT / "docs" / "formats.md", help="the text to score")
    parser.add_argument("--windows", type=int, default=4, help=f"how many windows of {WINDOW} tokens to score")
    parser.add_argument("--cases", metavar="REGEX", help="only the fixtures whose names match, and no real model")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    cases = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json") if "adapter" not in json.loads(path.read_text()))
    cases = [case for case in cases if re.search(arguments.cases or "", case)]
    with tempfile.TemporaryDirectory() as work:
        checks = Checks(arguments.shadelm.resolve(), arguments.llama, arguments.text, arguments.windows, Path(work), cases)
        checks.families_in_llama_cpp()
        checks.fixtures_in_transformers()
        checks.adapters_in_peft()
        for model in [] if arguments.cases else MODELS:
            f16 = checks.in_llama_cpp(model, "f16")
            checks.in_llama_cpp(model, "q8")
            checks.requantized(model, f16)
            checks.in_transformers(model, model, "from the hub")
            checks.in_transformers(model, f16, "from GGUF")
    sys.exit(f"{checks.failures} checks failed" if checks.failures else 0)


if __name__ == "__main__":
    main()
