#!/usr/bin/env python3
"""Checks and times the CUDA back end, in under eight minutes. Name stages to run only those.

Stages:
  tests         the GPU's tests, each in a process of its own
  calibration   offload-run --self-test --json
  benchmark     the standard benchmark with --vram 5G, 11G and unlimited, and --mem 4G and 28G
  long          a prompt of 20,000 tokens, and three turns of 500
  cpu           the standard benchmark on the CPU, with 1, 2, 4, 8 and 16 threads
  sanitizer     some of the tests under compute-sanitizer, if that is installed
  llama         only if it is named: llama.cpp on the standard benchmark and the long prompt

Variables:
  OUT=FOLDER          receives the results as they come (results, beside this program)
  MODEL=FILE          a model from replay_model.py (one of 18.6 GB is written beside this program)
  MODEL_FLAGS=...     for replay_model.py, such as "--layers 4"
  PROMPT=512  LONG=20000  TURN=500  DECODED=64       counts of tokens
  TESTS=PATTERN       runs only the tests whose names match, such as "whole *"
  TIMED_SECONDS=25    for the self-test's timing of kernels
  TIME_FACTOR=1       stretches every time limit
  LLAMA=PROGRAM       a llama-completion that is built with CUDA
  N_CPU_MOE=34        its --n-cpu-moe: choose the lowest that keeps it within VRAM
"""

import argparse
import contextlib
import fnmatch
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
RUN, BENCH = HERE / "bin/offload-run", HERE / "bin/offload-bench"
GIB = 1 << 30
OK, SKIPPED, FAILED, TIMED_OUT = "ok", "skipped", "FAILED", "TIMED OUT"

# When each stage must have ended, in seconds from the start. What one leaves over goes to the next. The model is
# written while the tests run, since they time nothing.
DEADLINES = {"tests": 130, "calibration": 235, "benchmark": 325, "long": 365, "cpu": 425, "sanitizer": 465}
MODEL_DEADLINE = 190
LLAMA_SECONDS = 600
TEST_SECONDS = 60
PARALLEL_TESTS = 8  # each takes a CUDA context of some hundred MiB

SCRIPT_TOKENS = 1280  # the model's text, "<0><1><2>...", wraps around after so many
# memcheck sees what a whole model does. The other two tools look only inside a kernel, and are slow.
MEMCHECK_TESTS = ["whole qwen3_moe_q4_k_m", "whole deepseek_v4_mxfp4", "whole qwen3_next", "every_type_with_*"]
RACE_TESTS = ["gates_biases_and_activations", "latent_values", "delta_rules", "choices", "every_scoring_at_*"]

Command = Sequence[str | int | Path]


def count_setting(name: str, default: int) -> int:
    return int(os.environ.get(name, default))


@dataclass
class Result:
    verdict: str
    stdout: str = ""
    seconds: float = 0


@dataclass
class Test:
    name: str
    command: Command


class Kit:
    """Runs commands under time limits, and writes what they give to the results folder at once."""

    def __init__(self, work: Path) -> None:
        self.started = time.monotonic()
        self.factor = float(os.environ.get("TIME_FACTOR", 1))
        self.work = work
        self.out = Path(os.environ.get("OUT", HERE / "results")).resolve()
        self.out.mkdir(parents=True, exist_ok=True)
        self.model = Path(os.environ.get("MODEL", HERE / "replay.gguf")).resolve()
        self.lock = threading.Lock()
        self.running: set[int] = set()
        self.stopped = False
        libraries = os.pathsep.join(filter(None, [str(HERE / "lib"), os.environ.get("LD_LIBRARY_PATH")]))
        # The tests look for their fixtures beside OFFLOAD_SOURCE. A new cache folder makes every self-test run.
        self.environment = {
            **os.environ,
            "LD_LIBRARY_PATH": libraries,
            "OFFLOAD_SOURCE": str(HERE / "tests"),
            "XDG_CACHE_HOME": str(work / "cache"),
        }

    def deadline(self, seconds_from_start: float) -> float:
        return self.started + seconds_from_start * self.factor

    def write(self, name: str, text: str) -> None:
        with self.lock, open(self.out / name, "a") as file:
            file.write(text)

    def say(self, line: str) -> None:
        print(line, flush=True)
        self.write("summary.txt", line + "\n")

    def record(self, **figures: object) -> None:
        self.write("results.jsonl", json.dumps(figures) + "\n")

    def run(
        self, command: Command, deadline: float, log: str = "runs.log", environment: dict[str, str] | None = None
    ) -> Result:
        """The command's process group is killed at the deadline. What it had printed is logged all the same."""
        words = [str(word) for word in command]
        started = time.monotonic()
        if started >= deadline or self.stopped:
            self.write(log, f"$ {shlex.join(words)}\n(no time was left)\n\n")
            return Result(TIMED_OUT)
        # Files, since a pipe would stay open for as long as a process that is stuck in the driver lives.
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            try:
                process = subprocess.Popen(
                    words,
                    cwd=self.work,
                    env=environment or self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                self.write(log, f"$ {shlex.join(words)}\n({error})\n\n")
                return Result(FAILED)
            verdict = self.await_process(process, deadline)
            out.seek(0)
            err.seek(0)
            result = Result(verdict, out.read(), time.monotonic() - started)
            ending = f"({verdict} after {result.seconds:.1f} s, exit status {process.returncode})"
            self.write(log, f"$ {shlex.join(words)}\n{result.stdout}{err.read()}{ending}\n\n")
        return result

    def await_process(self, process: "subprocess.Popen[bytes]", deadline: float) -> str:
        self.running.add(process.pid)
        try:
            return OK if process.wait(deadline - time.monotonic()) == 0 else FAILED
        except subprocess.TimeoutExpired:
            return TIMED_OUT
        finally:
            kill_group(process.pid)
            self.running.discard(process.pid)

    def stop(self) -> None:
        self.stopped = True
        for pid in list(self.running):
            kill_group(pid)


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def overall(verdicts: Sequence[str]) -> str:
    return next((verdict for verdict in (FAILED, TIMED_OUT, OK) if verdict in verdicts), SKIPPED)


def part_of_time(deadline: float, runs_left: int) -> float:
    """A run may take twice its even share, so that one which hangs leaves time for the others."""
    now = time.monotonic()
    return min(deadline, now + 2 * (deadline - now) / runs_left)


# ---- Tests ----


def list_tests(kit: Kit, patterns: Sequence[str], deadline: float) -> list[Test]:
    tests = []
    for program in sorted((HERE / "tests").iterdir()):
        listing = kit.run([program, "--list"], min(deadline, time.monotonic() + TEST_SECONDS), "tests.log")
        if listing.verdict != OK:
            # Running it whole then counts as the failure.
            tests.append(Test(program.name, [program]))
            continue
        for name in listing.stdout.splitlines():
            if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                tests.append(Test(name, [program, name]))
    return tests


def run_tests(kit: Kit, tests: Sequence[Test], deadline: float, log: str) -> str:
    def run_one(test: Test) -> str:
        result = kit.run(test.command, min(deadline, time.monotonic() + TEST_SECONDS * kit.factor), log)
        if result.verdict != OK:
            kit.say(f"  {result.verdict}: {test.name}")
            return result.verdict
        return OK if "[       OK ]" in result.stdout else SKIPPED

    with ThreadPoolExecutor(min(PARALLEL_TESTS, len(os.sched_getaffinity(0)))) as pool:
        verdicts = list(pool.map(run_one, tests))
    kit.say(
        "  " + (", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).items()) or "no test matches")
    )
    return overall(verdicts)


def stage_tests(kit: Kit, deadline: float) -> str:
    return run_tests(kit, list_tests(kit, [os.environ.get("TESTS", "*")], deadline), deadline, "tests.log")


def stage_sanitizer(kit: Kit, deadline: float) -> str:
    sanitizer = shutil.which("compute-sanitizer", path=os.environ.get("PATH", "") + ":/usr/local/cuda/bin")
    if not sanitizer:
        kit.say("  compute-sanitizer is not installed")
        return SKIPPED
    whole, kernels = list_tests(kit, MEMCHECK_TESTS, deadline), list_tests(kit, RACE_TESTS, deadline)
    tests = []
    for tool, subset in (("memcheck", whole + kernels), ("racecheck", kernels), ("synccheck", kernels)):
        # A call that is refused, such as one to pin memory, is no error of a kernel's.
        prefix: Command = [sanitizer, "--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
        tests += [Test(f"{tool}, {test.name}", [*prefix, *test.command]) for test in subset]
    return run_tests(kit, tests, deadline, "sanitizer.log")


def stage_calibration(kit: Kit, deadline: float) -> str:
    result = kit.run(
        [RUN, "--self-test", "--json", "--self-test-seconds", count_setting("TIMED_SECONDS", 25)], deadline
    )
    if result.stdout:
        (kit.out / "self-test.json").write_text(result.stdout)
        report = json.loads(result.stdout)
        passed = sum(check["passed"] for check in report["checks"])
        kit.say(f"  {report['gpu']}, {report['driver']}: {passed} of {len(report['checks'])} checks passed")
    return result.verdict


# ---- Benchmarks ----


def make_model(kit: Kit) -> None:
    """Leaves no model behind if it fails, which fails the stages that need one."""
    trace, partial = HERE / "routes.trace", kit.model.with_suffix(".partial")
    if kit.model.exists() or not trace.exists():
        return
    flags = shlex.split(os.environ.get("MODEL_FLAGS", ""))
    command: Command = [sys.executable, HERE / "python/replay_model.py", trace, partial, *flags]
    deadline = kit.deadline(MODEL_DEADLINE)
    result = kit.run(command, deadline, environment=dict(os.environ))
    # Writing back what is still in the page cache would disturb the first benchmark.
    if result.verdict == OK and kit.run(["sync", partial], deadline, environment=dict(os.environ)).verdict == OK:
        partial.rename(kit.model)
    partial.unlink(missing_ok=True)


def script(count: int, end: int) -> str:
    """Returns so many tokens of the model's text, ending before the token `end`."""
    return "".join(f"<{token % SCRIPT_TOKENS}>" for token in range(end - count, end))


def text_file(kit: Kit, name: str, text: str) -> Path:
    (kit.work / name).write_text(text)
    return kit.work / name


def fits_in_ram(kit: Kit, gibibytes: int) -> bool:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) * 1024
    return min(gibibytes * GIB, kit.model.stat().st_size + GIB) <= available


def standard_benchmark(kit: Kit, stage: str, gibibytes: int, flags: Command, deadline: float) -> str:
    flags = ["--mem", f"{gibibytes}G", *flags]
    label = " ".join(map(str, flags))
    if not fits_in_ram(kit, gibibytes):
        kit.say(f"  {label}: skipped, since this machine has less RAM")
        return SKIPPED
    decoded, stats_file = count_setting("DECODED", 64), kit.work / "stats.json"
    prompt = text_file(kit, "prompt.txt", script(count_setting("PROMPT", 512), 512))
    request: Command = ["--raw", "--temp", 0, "-c", 2048, "-f", prompt, "-n", decoded + 1, "--no-profile"]
    result = kit.run([RUN, "-m", kit.model, "--draft", "off", *flags, *request, "--stats-json", stats_file], deadline)
    if result.verdict != OK:
        kit.say(f"  {label}: {result.verdict}")
        return result.verdict
    stats = json.loads(stats_file.read_text())
    right = result.stdout.startswith(script(decoded, 512 + decoded))
    kit.record(stage=stage, flags=label, right_text=right, stats=stats)
    speeds = f"prefill {stats['prefill_tok_s']:.1f} and decode {stats['decode_tok_s']:.1f} tokens a second"
    kit.say(f"  {label}: {speeds}, loaded in {stats['load_s']:.1f} s" + ("" if right else "; THE TEXT IS WRONG"))
    return OK if right else FAILED


def stage_benchmark(kit: Kit, deadline: float) -> str:
    runs = [(ram, vram) for vram in (["--vram", "5G"], ["--vram", "11G"], []) for ram in (4, 28)]
    verdicts = []
    for done, (ram, vram) in enumerate(runs):
        verdicts.append(
            standard_benchmark(
                kit, "benchmark", ram, ["--device", "cuda", *vram], part_of_time(deadline, len(runs) - done)
            )
        )
    return overall(verdicts)


def stage_cpu(kit: Kit, deadline: float) -> str:
    counts = [threads for threads in (1, 2, 4, 8, 16) if threads <= len(os.sched_getaffinity(0))]
    ram = 28 if fits_in_ram(kit, 28) else 4
    verdicts = []
    for done, threads in enumerate(counts):
        # One thread takes about as long as all the other counts together.
        runs_left = min(len(counts) - done, 3)
        verdicts.append(
            standard_benchmark(kit, "cpu", ram, ["--device", "cpu", "-t", threads], part_of_time(deadline, runs_left))
        )
    if len(counts) < 5:
        kit.say(f"  more than {counts[-1]} threads: skipped, since this machine has fewer cores")
    return overall(verdicts)


def stage_long(kit: Kit, deadline: float) -> str:
    text = text_file(kit, "text.txt", script(SCRIPT_TOKENS, SCRIPT_TOKENS))
    counts: Command = [
        "--first",
        count_setting("LONG", 20000),
        "--later",
        count_setting("TURN", 500),
        "-n",
        count_setting("DECODED", 64),
    ]
    engine: Command = ["-m", kit.model, "--device", "cuda", "--vram", "11G", "--no-profile"]
    result = kit.run([BENCH, "turns", *engine, "-f", text, *counts, "--json"], deadline)
    for turn in json.loads(result.stdout) if result.verdict == OK else []:
        kit.record(stage="long", **turn)
        speeds = f"prefill {turn['prefill_tok_s']:.1f} and decode {turn['decode_tok_s']:.1f} tokens a second"
        kit.say(f"  {turn['prompt_tokens']} tokens after {turn['context']}: {speeds}")
    return result.verdict


def stage_llama(kit: Kit, deadline: float) -> str:
    if "LLAMA" not in os.environ:
        kit.say("  LLAMA names no program")
        return SKIPPED
    decoded, long = count_setting("DECODED", 64), count_setting("LONG", 20000)
    flags: Command = [
        "-m",
        kit.model,
        "-ngl",
        99,
        "--n-cpu-moe",
        count_setting("N_CPU_MOE", 34),
        "--temp",
        0,
        "-n",
        decoded + 1,
    ]
    verdicts = []
    for count, end, context in ((count_setting("PROMPT", 512), 512, 2048), (long, long, long + decoded + 8)):
        prompt = text_file(kit, "prompt.txt", script(count, end))
        command: Command = [os.environ["LLAMA"], *flags, "-c", context, "-f", prompt]
        verdicts.append(kit.run(command, deadline, environment=dict(os.environ)).verdict)
    kit.say("  its speeds are in runs.log")
    return overall(verdicts)


STAGES: dict[str, Callable[[Kit, float], str]] = {
    "tests": stage_tests,
    "calibration": stage_calibration,
    "benchmark": stage_benchmark,
    "long": stage_long,
    "cpu": stage_cpu,
    "sanitizer": stage_sanitizer,
    "llama": stage_llama,
}
NEED_MODEL = {"benchmark", "long", "cpu", "llama"}


def run_stage(kit: Kit, name: str) -> str:
    if name in NEED_MODEL and not kit.model.exists():
        kit.say(f"  there is no {kit.model}; see runs.log")
        return FAILED
    deadline = kit.deadline(DEADLINES[name]) if name in DEADLINES else time.monotonic() + LLAMA_SECONDS * kit.factor
    try:
        return STAGES[name](kit, deadline)
    except (OSError, ValueError, KeyError) as error:
        # A program that broke down may leave half a report, and the later stages must still run.
        kit.say(f"  {error!r}")
        return FAILED


def has_gpu(kit: Kit) -> bool:
    """Without a GPU the tests would skip, which must not pass for a success. One that is broken is worth testing."""
    probe: Command = [BENCH, "gpu", "--kernel", "F32", "--rows", 8, "--columns", 256, "--tokens", 1, "--ring", "64K"]
    kit.run(probe, kit.deadline(TEST_SECONDS))
    said = (kit.out / "runs.log").read_text()
    reasons = [line for line in said.splitlines() if "no GPU was found" in line or "has no CUDA" in line]
    for reason in reasons:
        kit.say(f"nothing was checked: {reason}")
    return not reasons


def run_stages(kit: Kit, names: Sequence[str]) -> int:
    for name in ("summary.txt", "runs.log", "tests.log", "sanitizer.log", "results.jsonl", "self-test.json"):
        (kit.out / name).unlink(missing_ok=True)
    if not has_gpu(kit):
        return 1
    maker = threading.Thread(target=make_model, args=[kit]) if NEED_MODEL & set(names) else None
    if maker:
        maker.start()
    verdicts = {}
    for name in names:
        # Nothing may run beside what is timed.
        if maker and name != "tests":
            maker.join()
        kit.say(f"==== {name}, from {time.monotonic() - kit.started:.0f} s")
        verdicts[name] = run_stage(kit, name)
    kit.say(f"==== summary, after {time.monotonic() - kit.started:.0f} s")
    for name, verdict in verdicts.items():
        kit.say(f"{name}: {verdict}")
    return 1 if overall(list(verdicts.values())) in (FAILED, TIMED_OUT) else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    names = parser.parse_args().stages or list(DEADLINES)
    for name in names:
        if name not in STAGES:
            parser.error(f"there is no stage named {name}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Beside this program, since /tmp may refuse the direct reads that the tests make.
    with tempfile.TemporaryDirectory(dir=HERE) as work:
        kit = Kit(Path(work))
        try:
            return run_stages(kit, [name for name in STAGES if name in names])
        finally:
            kit.stop()


if __name__ == "__main__":
    sys.exit(main())
