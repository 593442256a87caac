#!/usr/bin/env python3
"""Compare offload's speed under different flags, finely enough to see a few percent.

A machine's speed drifts by more than that between whole runs. So every variant runs the standard benchmark in a
process of its own, and they take turns while the others are stopped: in short slices of the prompt, and then token by
token. All must fit in memory at once.

"Stolen" is the time for which a virtual machine's host held its cores back. Where the host counts the disk's work
against the cores' quota, overlapping the two gains less; --pause lets that quota recover between tokens.

    paired.py replay.gguf --flags '--mem 3.5G' --variant 'off=--prefetch off' --variant 'pack=-m replay.pack'
"""

import argparse
import json
import os
import random
import select
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from compare import BENCH, PROMPT_END, script

SLICE_SECONDS = 0.05


def stolen_seconds() -> float:
    """The mean over the cores."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


class Runner:
    def __init__(self, command: list[str], stats: Path) -> None:
        self.stats = stats
        self.process = subprocess.Popen(
            [*command, "--stats-json", str(stats)], bufsize=0, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        # This script must stop it promptly: stopped in a later wait for the disk, it counts the pause as waiting.
        os.sched_setscheduler(self.process.pid, os.SCHED_IDLE, os.sched_param(0))
        self.process.send_signal(signal.SIGSTOP)
        self.slices: list[tuple[float, float]] = []  # when it ran, up to its first token
        self.seconds: list[float] = []
        self.stolen = 0.0

    def run_slice(self) -> bool:
        """Whether it has come to its first token."""
        assert self.process.stdout
        start = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        printed, _, _ = select.select([self.process.stdout], [], [], SLICE_SECONDS)
        self.process.send_signal(signal.SIGSTOP)
        self.slices.append((start, time.perf_counter()))
        return bool(printed)

    def prompt_seconds(self, with_stops: float) -> float:
        began = self.slices[-1][1] - with_stops
        return sum(end - max(start, began) for start, end in self.slices if end > began)

    def time_token(self, token: int) -> float:
        assert self.process.stdout and self.process.stderr
        expected = script(token, token + 1).encode()
        stolen, start = stolen_seconds(), time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        printed = self.process.stdout.read(len(expected))
        self.process.send_signal(signal.SIGSTOP)
        seconds = time.perf_counter() - start
        self.stolen += stolen_seconds() - stolen
        if printed != expected:
            self.process.kill()
            sys.exit(f"offload-run printed {printed!r}, not {expected!r}:\n{self.process.stderr.read().decode()}")
        return seconds

    def finish(self) -> dict[str, float]:
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()
        return dict(json.loads(self.stats.read_text()))


def ratio_error(seconds: list[float], baseline: list[float]) -> float:
    """The standard error of the ratio of their sums."""
    ratio = sum(seconds) / sum(baseline)
    residuals = [own - ratio * other for own, other in zip(seconds, baseline, strict=True)]
    return float(statistics.stdev(residuals) * len(residuals) ** 0.5 / sum(baseline))


def describe(runner: Runner, baseline: Runner, prompt: int) -> dict[str, str]:
    stats, seconds, count = runner.finish(), sum(runner.seconds), len(runner.seconds)
    ratio, error = seconds / sum(baseline.seconds), ratio_error(runner.seconds, baseline.seconds)
    return {
        "Prefill tok/s": f"{prompt / runner.prompt_seconds(stats['prefill_s']):.1f}",
        "Decode tok/s": f"{count / seconds:.2f}",
        "Default's ratio": f"{ratio:.3f} ± {error:.3f}",
        "Waiting": f"{stats['disk_wait_s'] / seconds:.0%}",
        "Checking": f"{stats['decode_check_s'] / seconds:.1%}",
        "Stolen": f"{runner.stolen / seconds:.0%}",
        "Hit rate": f"{stats['hit_rate']:.0%}",
        "Recall": f"{stats['prefetch_recall']:.0%}",
        "Read MB": f"{stats['decode_bytes_read'] / count / 1e6:.0f}",
        "Wasted MB": f"{stats['prefetch_wasted_bytes'] / count / 1e6:.0f}",
    }


def print_table(runners: dict[str, Runner], prompt: int) -> None:
    rows = [{"Variant": name} | describe(runner, runners["default"], prompt) for name, runner in runners.items()]
    print("| " + " | ".join(rows[0]) + " |\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print("| " + " | ".join(row.values()) + " |")


def take_turns(runners: list[Runner], count: int, pause: float) -> None:
    """In random order, since a read may be faster just after another process has made it."""
    prefilling = runners
    while prefilling:
        prefilling = [runner for runner in random.sample(prefilling, len(prefilling)) if not runner.run_slice()]
    for runner in runners:
        runner.time_token(PROMPT_END)
    for token in range(PROMPT_END + 1, PROMPT_END + 1 + count):
        for runner in random.sample(runners, len(runners)):
            time.sleep(pause)
            runner.seconds.append(runner.time_token(token))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF from replay_model.py")
    parser.add_argument("--flags", default="", help="for every variant")
    parser.add_argument("--variant", action="append", required=True, metavar="NAME=FLAGS", help="beside the default")
    parser.add_argument("--prompt", type=int, default=512, help="prompt tokens (512)")
    parser.add_argument("-n", type=int, default=200, help="tokens to decode (200)")
    parser.add_argument("--pause", type=float, default=0, help="seconds of rest before each token (0)")
    parser.add_argument("--build", type=Path, default=BENCH.parents[1] / "build", help="where the programs are")
    args = parser.parse_args()

    command = [
        str(args.build / "offload-run"),
        "-m",
        args.model,
        "-p",
        script(PROMPT_END - args.prompt, PROMPT_END),
        "-n",
        str(args.n + 1),
    ]
    command += shlex.split(f"--raw --temp 0 -c 2048 -t 2 --device cpu --no-profile {args.flags}")
    runners: dict[str, Runner] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for index, variant in enumerate(["default=", *args.variant]):
                name, _, flags = variant.partition("=")
                runners[name] = Runner(command + shlex.split(flags), Path(folder, str(index)))
            take_turns(list(runners.values()), args.n, args.pause)
            print_table(runners, args.prompt)
        finally:
            for runner in runners.values():
                runner.process.kill()


if __name__ == "__main__":
    main()
