#!/usr/bin/env python3
"""Compare offload's decode speed under different flags, finely enough to see a few percent.

A machine's speed drifts by more than that between whole runs. So every variant runs the standard benchmark in a
process of its own, and they take turns token by token while the others are stopped. All must fit in memory at once.

    paired.py replay.gguf --flags '--mem 3.5G' --variant 'off=--prefetch off' --variant 'pack=-m replay.pack'
"""

import argparse
import json
import os
import random
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from compare import BENCH, PROMPT_END, script


class Runner:
    def __init__(self, command: list[str], stats: Path) -> None:
        self.stats = stats
        self.process = subprocess.Popen(
            [*command, "--stats-json", str(stats)], bufsize=0, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        # This script must stop it promptly: stopped in a later wait for the disk, it counts the pause as waiting.
        os.sched_setscheduler(self.process.pid, os.SCHED_IDLE, os.sched_param(0))
        self.seconds: list[float] = []

    def time_token(self, token: int) -> float:
        assert self.process.stdout and self.process.stderr
        expected = script(token, token + 1).encode()
        start = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        printed = self.process.stdout.read(len(expected))
        self.process.send_signal(signal.SIGSTOP)
        if printed != expected:
            self.process.kill()
            sys.exit(f"offload-run printed {printed!r}, not {expected!r}:\n{self.process.stderr.read().decode()}")
        return time.perf_counter() - start

    def finish(self) -> dict[str, float]:
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()
        return dict(json.loads(self.stats.read_text()))


def ratio_error(seconds: list[float], baseline: list[float]) -> float:
    """The standard error of the ratio of their sums."""
    ratio = sum(seconds) / sum(baseline)
    residuals = [own - ratio * other for own, other in zip(seconds, baseline, strict=True)]
    return float(statistics.stdev(residuals) * len(residuals) ** 0.5 / sum(baseline))


def print_table(runners: dict[str, Runner], count: int) -> None:
    print("| Variant | Decode tok/s | Default's ratio | Waiting | Checking | Hit rate | Recall | Read MB | Wasted MB |")
    print("|---|---|---|---|---|---|---|---|---|")
    baseline = runners["default"].seconds
    for name, runner in runners.items():
        stats, seconds = runner.finish(), sum(runner.seconds)
        ratio = f"{seconds / sum(baseline):.3f} ± {ratio_error(runner.seconds, baseline):.3f}"
        shares = [
            stats["disk_wait_s"] / seconds,
            (stats["decode_check_s"] + stats["decode_check_in_use_s"]) / seconds,
            stats["hit_rate"],
            stats["prefetch_recall"],
        ]
        sizes = [stats[key] / count / 1e6 for key in ("decode_bytes_read", "prefetch_wasted_bytes")]
        cells = [name, f"{count / seconds:.2f}", ratio, *(f"{s:.0%}" for s in shares), *(f"{s:.0f}" for s in sizes)]
        print("| " + " | ".join(cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF from replay_model.py")
    parser.add_argument("--flags", default="", help="for every variant")
    parser.add_argument("--variant", action="append", required=True, metavar="NAME=FLAGS", help="beside the default")
    parser.add_argument("--prompt", type=int, default=512, help="prompt tokens (512)")
    parser.add_argument("-n", type=int, default=200, help="tokens to decode (200)")
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build", help="where the programs are")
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
                runners[name].time_token(PROMPT_END)
            for token in range(PROMPT_END + 1, PROMPT_END + 1 + args.n):
                # In random order, since a read may be faster just after another process has made it.
                for runner in random.sample(list(runners.values()), len(runners)):
                    runner.seconds.append(runner.time_token(token))
            print_table(runners, args.n)
        finally:
            for runner in runners.values():
                runner.process.kill()


if __name__ == "__main__":
    main()
