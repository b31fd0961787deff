"""Measures one row after another, and saves the tables after each."""

import argparse
import dataclasses
import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .ours import Shadelm
from .page import Result, Table, line
from .peers import Llama, Torch
from .process import Runner, Unmeasured
from .rows import Row, Rows

DOCS = Path(__file__).resolve().parents[2] / "docs" / "performance.md"
# Between them: both integer decoders, heads of 64 and 128, and the backward pass.
VERIFIED = [["shape:smollm2-135m", "--weights", "q8"], ["shape:qwen3-0.6b", "--weights", "q4"], ["shape:gpt2-124m", "--backward"]]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/compare run KIT",
        description="Results go to KIT/results.md and KIT/results.json, and every program's output to KIT/log. "
        "A run with all its rows at full size, on hardware, also rewrites docs/performance.md.",
    )
    for name in ["kit", "native", "shadelm", "llama", "python"]:
        parser.add_argument(f"--{name}", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--device", help="cpu, or an index from `shadelm devices` [default: the best hardware GPU, then the CPU]")
    parser.add_argument("--rows", type=re.compile, metavar="REGEX", help="only the rows whose work matches, such as 'Prefill|1b'")
    parser.add_argument("--minutes", type=float, default=30, help="rows that do not fit stay unmeasured [default: 30]")
    parser.add_argument("--quick", action="store_true", help="tiny models and few tokens, to see that everything runs")
    return parser.parse_args()


def measure(row: Row, result: Result, device: Any) -> None:
    result.ours, others = 0.0, []
    # A processor's speed drifts with the machine's other work, so the two take turns and each keeps its best.
    for _ in range(3 if device["device"] == "cpu" else 1):
        ours = row.ours()
        result.ours = max(result.ours, ours.rate)
        others.append(row.theirs())
    theirs = max(others, key=lambda speed: speed.rate)
    result.theirs, result.note = theirs.rate, theirs.settings
    result.met = row.target is not None and result.ours >= row.target * theirs.rate
    if row.memory and theirs.peak_bytes:
        share = ours.peak_bytes / theirs.peak_bytes
        result.met &= share <= row.memory
        result.note += f"; ours takes {share:.0%} of the memory, and the target allows {row.memory:.0%}"
    if row.bandwidth:
        wanted, step_bytes = row.bandwidth
        share = result.ours * step_bytes() / 1e9 / device["peaks"]["gb_s"]
        result.met |= share >= wanted
        result.note += f"; ours is {share:.0%} of the bandwidth, and {wanted:.0%} also meets the target"


def describe(device: Any, rows: Rows) -> str:
    def known(version: Callable[[], str]) -> str:
        try:
            return version()
        except Unmeasured:
            return "missing"

    ours, peaks = rows.shadelm, device["peaks"]
    if device["device"] == "cpu":
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{model[1]}, {device['name']}" if model else device["name"]
    else:
        name = (
            f"{device['name']}, {device['driver']}, with kernels `{device['kernels']}`, {'' if device['tuned'] else 'not '}tuned"
        )
    version = ours.runner.run([ours.build / "shadelm", "--version"]).stdout.strip()
    return (
        f"{name}. Its peaks are {peaks['gb_s']:.0f} GB/s and {peaks['tflop_s']:.3g} TFLOP/s in f32. "
        f"{version}, llama.cpp {known(rows.llama.version)}, PyTorch {known(rows.torch.version)}."
        + (" These are `--quick` sizes, not those that the rows name." if rows.quick else "")
    )


def compare(args: argparse.Namespace, folder: Path) -> bool:
    """Returns whether every row that had a device was measured."""
    runner = Runner(args.minutes, args.kit / "log")
    *gpus, cpu = runner.run([args.shadelm / "shadelm", "devices", "--peaks", "--json"]).records()
    gpus = [gpu for gpu in gpus if not gpu["error"] and (gpu["device"] == args.device or not (args.device or gpu["software"]))]
    if args.device not in (None, "cpu") and not gpus:
        raise Unmeasured(f"there is no usable device {args.device}; `shadelm devices` lists them")
    devices = {"GPU": gpus[0] if gpus else None, "CPU": cpu if args.device in (None, "cpu") else None}
    whole = not (args.quick or args.rows or (gpus and gpus[0]["software"]))
    tables: list[Table] = []

    def save() -> None:
        (args.kit / "results.json").write_text(json.dumps([dataclasses.asdict(table) for table in tables], indent=1))
        (args.kit / "results.md").write_text("\n".join(table.report() for table in tables if table.heading))
        if whole:
            tables[-1].write(DOCS)

    complete = True
    for name, device in devices.items():
        gpu: Any = device if name == "GPU" and device else {"device": "cpu", "name": None, "software": False}
        ours = Shadelm(runner, args.shadelm, folder, gpu["device"])
        llama = Llama(runner, args.llama, args.native, gpu["name"], gpu["software"])
        all_rows = Rows(
            ours, llama, Torch(runner, args.python, "gpu" if gpu["name"] and not gpu["software"] else "cpu"), args.quick
        )
        rows = [
            row
            for row in (all_rows.on_gpu() if name == "GPU" else all_rows.on_cpu())
            if not args.rows or args.rows.search(row.work)
        ]
        tables.append(Table(name, results=[Result(row.work, row.beside, row.target) for row in rows]))
        save()
        if not device or not rows:
            continue
        tables[-1].heading = describe(device, all_rows)
        if name == "GPU":
            for flags in [["shape:stories260k", "--backward"]] if args.quick else VERIFIED:
                ours.record("verify", *flags)
            tables[-1].heading += " `verify` passes."
        print(tables[-1].heading, flush=True)
        for row, result in zip(rows, tables[-1].results, strict=True):
            try:
                measure(row, result, device)
            except Unmeasured as error:
                result.note, complete = str(error), False
            print(line(result.details()), flush=True)
            save()
    if not any(table.results for table in tables):
        raise Unmeasured("no row matches --rows")
    return complete


def main() -> None:
    args = parse()
    try:
        # The models' files take up to 30 GB.
        with tempfile.TemporaryDirectory(dir=args.kit) as folder:
            complete = compare(args, Path(folder))
    except Unmeasured as error:
        sys.exit(f"error: {error}")
    sys.exit(None if complete else f"some rows are unmeasured; {args.kit / 'log'} has every program's output")


main()
