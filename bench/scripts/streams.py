#!/usr/bin/env python3
"""Measure offload-serve's total decoding speed with several streams at once, on a replay model.

Each count of streams gets a fresh server with that --parallel. The streams start far apart in the trace, so
they share only the experts that different passages of one text share. Only the time in which all of them are
decoding counts. Needs an otherwise idle machine.

    streams.py replay.gguf --streams 1 2 4 -- --mem 4G -t 2
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import with_ram
from compare import BENCH, SCRIPT_TOKENS, script

Status = dict[str, Any]


@contextmanager
def serving(args: argparse.Namespace, streams: int) -> Iterator[int]:
    """Yields the port."""
    with_ram.evict(args.model)
    fixed = ["--port", "0", "--parallel", str(streams), "-c", "2048", "--device", "cpu", "--no-profile"]
    command = [args.build / "offload-serve", "-m", args.model, *fixed, *args.flags]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"listening on \S+:(\d+)", log)):
                line = server.stderr.readline() if server.stderr else ""
                log += line or sys.exit(f"the server failed:\n{log}")
            yield int(found[1])
        finally:
            server.terminate()
            server.communicate()


def call(port: int, path: str, body: Status | None = None) -> Status:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
    answer: Status = json.load(connection.getresponse())
    if "error" in answer:
        sys.exit(answer["error"]["message"])
    return answer


def complete(port: int, start: int, args: argparse.Namespace, count: int) -> None:
    end = start + args.prompt
    reply = call(port, "/v1/completions", {"prompt": script(start, end), "max_tokens": count, "temperature": 0})
    if reply["choices"][0]["text"] != script(end, end + count):
        sys.exit(f"the model left its script: {reply['choices'][0]['text'][-200:]}")


def measure(args: argparse.Namespace, streams: int) -> tuple[float, float, float, float]:
    """Returns tokens a second in all, megabytes read for a token, the hit rate, and the mean batch."""
    starts = [SCRIPT_TOKENS * stream // streams for stream in range(streams)]
    with serving(args, streams) as port, ThreadPoolExecutor(streams) as pool:
        # The prompts go first, so that the streams then start together from their cached prefixes.
        list(pool.map(lambda start: complete(port, start, args, 1), starts))
        running = [pool.submit(complete, port, start, args, args.n) for start in starts]
        samples = []
        while not all(future.done() for future in running):
            status = call(port, "/status")
            if status["requests_running"] == streams and status["prefill_tokens_total"] >= streams * (args.prompt + 1):
                samples.append(status)
            time.sleep(0.25)
        for future in running:
            future.result()
    gains = {name: samples[-1][name] - samples[0][name] for name in samples[0] if "_total" in name} if samples else {}
    if not (tokens := gains.get("decode_tokens_total")):
        sys.exit("the replies were too short to measure; raise -n")
    uses = sum(gains[f"expert_{kind}_total"] for kind in ("hits", "prefetched", "misses"))
    return (
        tokens / gains["decode_seconds_total"],
        gains["decode_read_bytes_total"] / tokens / 1e6,
        gains["expert_hits_total"] / uses,
        tokens / gains["decode_batches_total"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="from replay_model.py")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--prompt", type=int, default=32, help="tokens for each stream (32)")
    parser.add_argument("-n", type=int, default=64, help="tokens that each generates (64)")
    parser.add_argument("--rounds", type=int, default=3, help="whose median is printed (3)")
    parser.add_argument("--build", type=Path, default=BENCH.parents[1] / "build")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    args.flags = sys.argv[split + 1 :]

    rounds = [[measure(args, streams) for streams in args.streams] for _ in range(args.rounds)]
    medians = [[statistics.median(column) for column in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
    print("| Streams | Tokens/s in all | Ratio | For each | MB read a token | Hit rate | Mean batch |")
    print("|---|---|---|---|---|---|---|")
    for streams, (speed, read, hit_rate, batch) in zip(args.streams, medians, strict=True):
        cells = f"{speed:.2f} | {speed / medians[0][0]:.2f} | {speed / streams:.2f} | {read:.0f} | {hit_rate:.0%}"
        print(f"| {streams} | {cells} | {batch:.1f} |")


if __name__ == "__main__":
    main()
