#!/usr/bin/env python3
"""Run the standard benchmark: each contender in turn on one replay model, round after round.

Prints a table of medians with offload's ratio to each of the others. Needs an otherwise idle machine.

    compare.py replay.gguf --memory 4 8 resident --llama --ik PATH/llama-cli
    compare.py replay.gguf --memory 4 --variant 'off=--prefetch off' --variant 'pack=-m replay.pack'
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import with_ram

BENCH = Path(__file__).resolve().parent
SCRIPT_TOKENS, PROMPT_END = 1280, 512  # a longer prompt wraps around, and still ends with <511>
RESIDENT = "resident"

Figures = dict[str, float]


def script(first: int, end: int) -> str:
    return "".join(f"<{token % SCRIPT_TOKENS}>" for token in range(first, end))


class Benchmark:
    def __init__(self, args: argparse.Namespace, memory: str) -> None:
        self.args, self.memory = args, memory
        self.resident = memory == RESIDENT
        context = max(2048, args.prompt + 256)
        self.sizes = ["-c", str(context), "-t", str(args.threads)]
        self.prompt = ["-p", script(PROMPT_END - args.prompt, PROMPT_END)]

    def run(self, command: list[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
        if not self.resident:
            for argument in command:
                if argument.endswith((".gguf", ".pack")):
                    with_ram.evict(Path(argument))
        result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=folder)
        if result.returncode != 0:
            sys.exit(f"{shlex.join(command)[:300]} failed:\n{result.stderr[-2000:]}")
        return result

    def check_text(self, text: str) -> None:
        if script(PROMPT_END, PROMPT_END + self.args.n) not in text:
            sys.exit(f"the model left its script: {text[-200:]}")

    def engine_flags(self) -> list[str]:
        preload = ["--preload"] if self.resident else []
        return ["-m", self.args.model, *self.prompt, *self.sizes, "--device", "cpu", "--no-profile", *preload]

    def offload(self, flags: list[str]) -> Figures:
        with tempfile.NamedTemporaryFile("r") as stats:
            # One more token is printed than is decoded. After a long prompt the script repeats, and could be drafted.
            own = ["--raw", "--temp", "0", "--draft", "off", "-n", str(self.args.n + 1), "--stats-json", stats.name]
            self.check_text(self.run([str(self.args.build / "offload-run"), *self.engine_flags(), *own, *flags]).stdout)
            figures: Figures = json.load(stats)
        figures["read_mb"] = figures["decode_bytes_read"] / self.args.n / 1e6
        figures["wasted_mb"] = figures["prefetch_wasted_bytes"] / self.args.n / 1e6
        figures["check_share"] = figures["decode_check_s"] / figures["decode_s"]
        figures["wait_share"] = figures["disk_wait_s"] / figures["decode_s"]
        return figures

    def limit(self) -> Figures:
        command = [
            str(self.args.build / "offload-bench"),
            "speed",
            *self.engine_flags(),
            "-n",
            str(self.args.n),
            "--json",
        ]
        figures = json.loads(self.run(command).stdout)
        parts = {f"{part}_ms": value for part, value in figures["decode_ms"].items()}
        return {**figures, **parts, "disk_gb_s": figures["disk_bytes_s"] / 1e9}

    def llama(self) -> Figures:
        counts = ["--prompt", str(self.args.prompt), "-n", str(self.args.n)]
        repack = ["--repack"] if self.resident else []
        command = [sys.executable, str(BENCH / "peer_llama.py"), self.args.model, *counts, *self.sizes, *repack]
        figures = json.loads(self.run(command).stdout)
        if "AVX2 = 1" not in figures["system"] and "NEON = 1" not in figures["system"]:
            sys.exit(f"llama.cpp was not compiled for this processor: {figures['system']}")
        return dict(figures)

    def ik(self) -> Figures:
        memory = ["--run-time-repack"] if self.resident else ["--no-warmup"]
        own = ["--temp", "0", "-n", str(self.args.n + 1), "--no-display-prompt", *memory]
        with tempfile.TemporaryDirectory() as folder:  # it leaves a log where it runs
            result = self.run([self.args.ik, "-m", self.args.model, *self.prompt, *self.sizes, *own], folder)
        self.check_text(result.stdout)
        prefill, decode = re.findall(r"eval time.*?([\d.]+) tokens per second", result.stdout + result.stderr)
        return {"prefill_tok_s": float(prefill), "decode_tok_s": float(decode)}

    def contenders(self) -> dict[str, Callable[[], Figures]]:
        contenders: dict[str, Callable[[], Figures]] = {"offload": partial(self.offload, [])}
        for variant in self.args.variant:
            name, _, flags = variant.partition("=")
            contenders[f"offload, {name}"] = partial(self.offload, shlex.split(flags))
        if self.args.limit:
            contenders["offload-bench speed"] = self.limit
        if self.args.llama:
            contenders["llama.cpp"] = self.llama
        if self.args.ik:
            contenders["ik_llama.cpp"] = self.ik
        return contenders


def run_rounds(args: argparse.Namespace, memory: str) -> dict[str, list[Figures]]:
    # As with_ram.py does, but once for all runs: some machines take a minute to hand the ballast over.
    ballast = [] if memory == RESIDENT else with_ram.take_all_but(int(float(memory) * with_ram.GIB))
    contenders = Benchmark(args, memory).contenders()
    runs: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, measure in contenders.items():
            runs[name].append(figures := measure())
            print(f"{memory}, {name}: {figures['prefill_tok_s']:.2f} / {figures['decode_tok_s']:.2f}", file=sys.stderr)
    ballast.clear()
    return runs


NOTES = (
    "load_s hit_rate read_mb wait_share check_share prefetch_recall wasted_mb share_of_limit disk_gb_s read_limit_ms "
    "compute_limit_ms limit_ms drift disk_wait_ms attention_ms dense_ms experts_ms head_ms routing_ms idle_ms"
)


def print_rows(memory: str, runs: dict[str, list[Figures]]) -> None:
    def median(name: str, key: str) -> float:
        return statistics.median(figures[key] for figures in runs[name])

    for name, (first, *_) in runs.items():
        cells = [memory, name]
        for key in ("prefill_tok_s", "decode_tok_s"):
            cells += [f"{median(name, key):.2f}", f"{median('offload', key) / median(name, key):.2f}"]
        cells.append(", ".join(f"{key} {median(name, key):.3g}" for key in NOTES.split() if key in first))
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=os.path.abspath, help="a GGUF from replay_model.py")
    parser.add_argument("--memory", nargs="+", default=["4"], help=f"free GiB, or '{RESIDENT}' (4)")
    parser.add_argument("--llama", action="store_true", help="run llama.cpp; needs llama-cpp-python, compiled here")
    parser.add_argument("--ik", type=os.path.abspath, help="run this llama-cli of ik_llama.cpp")
    parser.add_argument("--variant", action="append", default=[], metavar="NAME=FLAGS", help="offload with more flags")
    parser.add_argument("--limit", action="store_true", help="run offload-bench speed: the disk's rate and the limit")
    parser.add_argument("--rounds", type=int, default=3, help="(3)")
    parser.add_argument("--prompt", type=int, default=512, help="prompt tokens (512)")
    parser.add_argument("-n", type=int, default=64, help="tokens to decode (64)")
    parser.add_argument("-t", "--threads", type=int, default=2, help="(2)")
    parser.add_argument("--build", type=Path, default=BENCH.parents[1] / "build", help="where the programs are")
    args = parser.parse_args()
    if args.memory != [RESIDENT] and with_ram.meminfo("SwapTotal"):
        parser.error("a memory limit needs a machine without swap")
    with_ram.set_kill_priority(1000)

    print("| Memory | Engine | Prefill tok/s | offload's ratio | Decode tok/s | offload's ratio | Notes |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for memory in args.memory:
        print_rows(memory, run_rounds(args, memory))


if __name__ == "__main__":
    main()
