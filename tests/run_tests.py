"""Runs the cmocka suites and pytest against one build folder, and ends with their total."""

import argparse
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
# The programs exit with 0, 1 or 2, so a report cannot pass for a failure that a test expects.
REPORT_OPTIONS = "exitcode=99:halt_on_error=1"
# What each sanitizer runs: meson's arguments and pytest's.
SELECTIONS: dict[str | None, tuple[list[str], list[str]]] = {
    None: ([], []),
    "address": ([], ["-m", "not slow"]),
    "thread": (["--suite", "threaded"], ["-m", "threaded"]),
}
# The meson suite whose tests read ../shared.
REFERENCE_SUITE = "reference"
# What meson runs for each half of the tests. tests/e2e/support/suites.py divides pytest's.
SUITES = {"plain": ["--no-suite", REFERENCE_SUITE], "references": ["--suite", REFERENCE_SUITE]}
# The plain tests of the programs share the cores. Each file stays with one worker, which builds its fixtures once.
PARALLEL = ["--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"]
# An emulator is slow, so it runs only what depends on the processor.
EMULATED = (
    ["kernel-variants", "cpu-multiply", "cpu-attention", "cpu-rows", "cpu-recurrent", "cpu-sparse", "pool"],
    ["tests/e2e/models/test_logits.py", "-k", "every_cpu_level and neon"],
)


def sanitizer_environment(sanitizer: str) -> dict[str, str]:
    return {
        "OFFLOAD_SANITIZER": sanitizer,
        "ASAN_OPTIONS": f"{REPORT_OPTIONS}:allocator_may_return_null=1",
        "UBSAN_OPTIONS": f"{REPORT_OPTIONS}:print_stacktrace=1",
        "TSAN_OPTIONS": f"{REPORT_OPTIONS}:allocator_may_return_null=1",
    }


def fixed_address_prefix() -> list[str]:
    """gcc 12's sanitizers crash at random where the kernel randomises more address bits than they expect."""
    prefix = ["setarch", os.uname().machine, "-R"]
    if subprocess.run([*prefix, "true"], stderr=subprocess.DEVNULL).returncode == 0:
        return prefix
    print("setarch -R is not allowed here; running with randomised addresses", file=sys.stderr)
    return []


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def run_and_count(command: list[str], report: Path, environment: dict[str, str]) -> Counter[str]:
    report.unlink(missing_ok=True)
    status = subprocess.run(command, cwd=ROOT, env=environment).returncode
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    counts = Counter(map(outcome, cases))
    for case in cases:
        if outcome(case) == "failed":
            print(f"failed test: {case.get('classname')}: {case.get('name')}", flush=True)
    # A leak found at exit fails a suite whose cases all passed, and running nothing is no success.
    if (status != 0 or not counts) and not counts["failed"]:
        counts["failed"] = 1
        print(f"failed test: the run that wrote {report}, outside any case", flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder that is already built")
    parser.add_argument("--sanitizer", choices=["address", "thread"], help="the one that it was built with")
    parser.add_argument("--emulated", action="store_true", help="a cross build; set OFFLOAD_EMULATOR to run it")
    parser.add_argument("--suite", choices=SUITES, help="what a bare clone can run, or the rest; default: both")
    args = parser.parse_args()
    build = args.build.resolve()
    environment = os.environ | {"OFFLOAD_BUILD": str(build)}
    prefix = []
    if args.sanitizer:
        environment |= sanitizer_environment(args.sanitizer)
        prefix = fixed_address_prefix()
    meson_selection, pytest_selection = EMULATED if args.emulated else SELECTIONS[args.sanitizer]
    if args.suite:
        meson_selection = [*meson_selection, *SUITES[args.suite]]
        environment["OFFLOAD_SUITE"] = args.suite
    if args.suite == "plain":
        # With this, a C test that misses a file of ../shared fails instead of skipping.
        environment["CI"] = "1"
        pytest_selection = [*pytest_selection, *PARALLEL]

    # The two suites may run at once, so each has files of its own.
    name = args.suite or "all"
    meson = ["meson", "test", "-C", str(build), "--no-rebuild", "--print-errorlogs", "--logbase", name]
    counts = run_and_count(prefix + meson + meson_selection, build / f"meson-logs/{name}.junit.xml", environment)
    report = build / f"pytest-{name}.xml"
    # Under the build folder, since /tmp is often a small tmpfs that refuses O_DIRECT.
    files = [f"--junitxml={report}", f"--basetemp={build / f'pytest-files-{name}'}"]
    pytest = [sys.executable, "-m", "pytest", "-q", "--durations=5", *files, *pytest_selection]
    counts += run_and_count(prefix + pytest, report, environment)

    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{counts['passed']} passed, {counts['failed']} failed{skipped}")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
