"""What the end-to-end tests share: running the programs, and reading what they write."""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from suites import SHARED, forbid_in_the_plain_suite

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("OFFLOAD_BUILD", ROOT / "build")).resolve()
EMULATOR = shlex.split(os.environ.get("OFFLOAD_EMULATOR", ""))  # for a cross build
FAMILIES = ["llama", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe"]
MIB = 1 << 20
RECORDED_FOLDER = ROOT / "tests/data/models"
RECORDED = sorted(folder.name for folder in RECORDED_FOLDER.iterdir())
QUANTISED = "qwen3_moe_wide"  # the recorded model whose GGUF is quantised, and split into three parts

unsanitized = pytest.mark.skipif(
    "OFFLOAD_SANITIZER" in os.environ, reason="a sanitizer's own memory and libraries are in the way"
)


def shared(name):
    path = SHARED / name
    forbid_in_the_plain_suite(path)
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is missing")
    return path


def execute(program, *arguments, expect=0, timeout=600, under=(), **options):
    """Runs one of the built programs, perhaps under a wrapper, and checks its exit status unless `expect` is None."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    command = [*under, *EMULATOR, BUILD / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=timeout, **options)
    assert expect is None or result.returncode == expect, result.stderr
    return result


def offload_run(*arguments, **options):
    return execute("offload-run", *arguments, **options)


@dataclass
class Reference:
    """A model, some tokens, and the logits that transformers gives for them."""

    model: Path
    tokens: list
    logits: np.ndarray

    @classmethod
    def read(cls, model, folder):
        tokens = json.loads((folder / "reference.json").read_text())
        return cls(model, tokens, np.fromfile(folder / "reference.f32", "<f4").reshape(len(tokens), -1))


@dataclass
class Outcome:
    stdout: str
    stderr: str
    logits: np.ndarray
    stats: dict


def id_list(tokens):
    return ",".join(map(str, tokens))


def evaluate(folder, model, tokens, *flags, **options):
    """Feeds the tokens, greedily and with no profile, and generates nothing unless the flags say so."""
    logits, stats = folder / "logits.f32", folder / "stats.json"
    defaults = ["-n", 0, "--temp", 0, "--no-profile", "--logits-out", logits, "--stats-json", stats]
    result = offload_run("-m", model, "--tokens", id_list(tokens), *defaults, *flags, **options)
    figures = json.loads(stats.read_text())
    rows = figures["prompt_tokens"] + round(figures["decode_s"] * figures["decode_tok_s"])
    return Outcome(result.stdout, result.stderr, np.fromfile(logits, "<f4").reshape(rows, -1), figures)


def row_errors(logits, expected):
    assert logits.shape == expected.shape
    return np.abs(logits - expected).max(axis=1)


def assert_rows_close(errors, bound, strays=0.2):
    """Bounds the errors of a run that rounds, given one error for each row of logits.

    Rounding can tip a nearly tied router or indexer, and that row is then far off, so no tight bound holds for all.
    The median must be under `bound`, and only the share `strays` of the rows may be beyond three times `bound`.
    The default suits activations of 8 bits, with which up to 16% of these random models' rows stray.
    """
    assert np.isfinite(errors).all()
    assert np.median(errors) < bound, np.sort(errors)
    assert np.mean(errors > 3 * bound) <= strays, np.sort(errors)
