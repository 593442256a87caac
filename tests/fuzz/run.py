"""Builds the libFuzzer targets with clang and runs each for a while. docs/internals/testing.md says more."""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from seeds import ROOT, STANDING, TARGETS, Seeds, dictionary

PROGRAMS = [
    "tests/fuzz/fuzzer",
    "offload-run",
    "offload-pack",
    "tests/drivers/state-driver",
    "tests/drivers/turn-driver",
]
FLAGS = "-gline-tables-only -fsanitize=fuzzer-no-link -fno-sanitize-recover=all"
# A template may take some seconds to reach its limit of steps, and many more under the sanitizers.
LIMITS = ["-timeout=120", "-rss_limit_mb=3072", "-malloc_limit_mb=1024"]


def compile_programs(build: Path, quick: bool) -> None:
    if not (build / "build.ninja").exists():
        options = ["-Db_sanitize=address,undefined", "-Db_lundef=false", "-Ddebug=false", "-Dcuda=disabled"]
        options += [f"-Doptimization={0 if quick else 1}"]
        options += [f"-Dc_args={FLAGS}"]
        subprocess.run(["meson", "setup", build, ROOT, *options], env=os.environ | {"CC": "clang"}, check=True)
    subprocess.run(["ninja", "-C", build, *PROGRAMS], check=True)


def plant_seeds(build: Path, targets: list[str], quick: bool) -> None:
    with tempfile.TemporaryDirectory(dir=build) as scratch:
        seeds = Seeds(build, Path(scratch), thorough=not quick)
        for target in targets:
            inputs = [] if (build / "corpus" / target).exists() else list(seeds.of(target))
            (build / "corpus" / target).mkdir(parents=True, exist_ok=True)
            for number, data in enumerate(inputs):
                (build / "corpus" / target / f"seed-{number}").write_bytes(data)
            (build / "corpus" / f"{target}.words").write_text(dictionary(target))
    STANDING.write_gguf(build / "standing.gguf")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def fuzz(build: Path, target: str, seconds: int) -> bool:
    corpus, findings = build / "corpus" / target, build / "findings" / target
    findings.mkdir(parents=True, exist_ok=True)
    flags = [f"-max_total_time={seconds}", f"-dict={corpus}.words", f"-artifact_prefix={findings}/", *LIMITS]
    started = cpu_seconds()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        settings = dict(OFFLOAD_FUZZ_TARGET=target, OFFLOAD_FUZZ_MODEL=str(build / "standing.gguf"), TMPDIR=scratch)
        command = [str(build / "tests/fuzz/fuzzer"), *flags, "-max_len=65536", "-print_final_stats=1", str(corpus)]
        result = subprocess.run(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True, errors="replace")
    runs = ["0", *re.findall(r"number_of_executed_units: (\d+)", result.stderr)][-1]
    edges = ["0", *re.findall(r" cov: (\d+)", result.stderr)][-1]
    if result.returncode != 0:
        print("\n".join(line[:200] for line in result.stderr.splitlines()[-120:] if not re.match(r"#\d", line)))
    verdict = "FAILED" if result.returncode else "ok"
    line = f"{target}: {verdict}, {cpu_seconds() - started:.1f} CPU seconds, {runs} runs, {edges} edges"
    print(line, flush=True)
    with (build / "fuzz.log").open("a") as log:
        print(line, file=log)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; default: all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target; 0 only prepares")
    parser.add_argument("--build", type=Path, default=ROOT / "build-ci/fuzz", help="keeps the corpus and the log")
    parser.add_argument("--quick", action="store_true", help="compile without optimising, and seed one family only")
    parser.add_argument("--prepared", action="store_true", help="use the build and the seeds as they are")
    args = parser.parse_args()
    build, targets = args.build.resolve(), args.targets or list(TARGETS)
    if unknown := set(targets) - set(TARGETS):
        parser.error(f"there is no target named {unknown.pop()}")
    if not args.prepared:
        compile_programs(build, args.quick)
        plant_seeds(build, targets, args.quick)
    passed = sum(fuzz(build, target, args.seconds) for target in targets) if args.seconds else len(targets)
    print(f"{passed} passed, {len(targets) - passed} failed")
    return passed < len(targets)


if __name__ == "__main__":
    sys.exit(main())
