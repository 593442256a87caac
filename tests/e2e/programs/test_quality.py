"""offload-bench quality, against figures computed from the logits of offload-run."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from server_support import with_tokenizer
from support import evaluate, execute, offload_run

PROMPT, SCORED = 8, 40


@pytest.fixture(scope="module")
def inputs(recorded_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    (folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog, and 1234567890 more. " * 2)
    return with_tokenizer(recorded_model("qwen3_moe").model, folder / "model"), folder / "text.txt"


def quality(inputs, *flags, **options):
    model, text = inputs
    settings = ("--prompt", PROMPT, "-n", SCORED, "--cache-slots", 20, "--prefetch", "off")
    return execute("offload-bench", "quality", "-m", model, "-f", text, *settings, *flags, **options)


def runs(inputs, *flags):
    return json.loads(quality(inputs, "--json", *flags).stdout)["runs"]


def test_misses_fall_and_divergence_rises_with_the_strength(inputs):
    report = json.loads(quality(inputs, "--json", "--strengths", "0,0.25,1").stdout)
    assert (report["tokens"], report["cache_slots"], report["experts"]) == (SCORED, 20, 64)
    exact, again, weak, strong = report["runs"]
    assert [run["strength"] for run in report["runs"]] == [0, 0, 0.25, 1]
    assert again | {"tok_s": 0} == exact | {"tok_s": 0} and again["top_token_agreement"] == 1
    assert exact["misses_per_token"] > weak["misses_per_token"] > strong["misses_per_token"]
    assert exact["kl_divergence"] == 0 < weak["kl_divergence"] < strong["kl_divergence"]


def test_a_quantised_kv_cache_is_scored_as_its_logits_say(inputs, tmp_path):
    model, text = inputs
    tokens = list(map(int, offload_run("-m", model, "--raw", "-f", text, "--tokenize").stdout.split()))
    rows = []
    for flags in (), ("--kv-type", "q8_0"):
        logits = evaluate(tmp_path, model, tokens[: PROMPT + SCORED], "-b", 1, *flags).logits[PROMPT:].astype(float)
        rows.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    exact, quantised = runs(inputs, "--kv-type", "q8_0")
    assert (exact["kv_cache"], quantised["kv_cache"], quantised["strength"]) == ("f16", "q8_0", 0)
    divergence = (np.exp(rows[0]) * (rows[0] - rows[1])).sum(axis=1).mean()
    assert quantised["kl_divergence"] == pytest.approx(divergence, rel=0.05)
    assert quantised["top_token_agreement"] == np.mean(rows[0].argmax(axis=1) == rows[1].argmax(axis=1))
    for run, row in zip([exact, quantised], rows, strict=True):
        chances = row[range(SCORED), tokens[PROMPT + 1 : PROMPT + SCORED + 1]]
        assert run["perplexity"] == pytest.approx(np.exp(-chances.mean()), rel=1e-3)


def test_the_table_and_the_chart_show_the_default_strengths(inputs, tmp_path):
    table = quality(inputs, "--svg", tmp_path / "chart.svg").stdout.splitlines()
    assert table[0].startswith(f"{SCORED} tokens, with 20 of 64 experts cached")
    rows = [line.split() for line in table[3:]]
    assert [row[0] for row in rows] == ["0", "0.25", "0.5", "0.75", "1"]
    misses, _ = ElementTree.parse(tmp_path / "chart.svg").findall(".//{*}polyline")
    heights = [(370 - float(point.split(",")[1])) / 3.02 for point in misses.get("points").split()]
    assert heights == pytest.approx([float(row[3].rstrip("%")) for row in rows], abs=0.6)


def test_prefer_cached_names_the_one_strength_to_try(inputs):
    assert [run["strength"] for run in runs(inputs, "--prefer-cached", 0.5, "-n", 2)] == [0, 0.5]


def test_mistakes_are_named(inputs, tmp_path):
    model, text = inputs
    before = text.read_bytes()
    for flags, status, words in [
        (["--strengths", "0.5,2"], 2, "from 0 to 1"),
        (["--strengths", "0.5,"], 2, "with commas"),
        (["--strengths", ",".join(["1"] * 17)], 2, "up to 16"),
        (["--strengths", "1", "--prefer-cached", "0.5"], 2, "not both"),
        (["--prompt", 5000], 1, "nothing is left"),
        (["-f", tmp_path / "absent.txt"], 1, "absent.txt"),
        (["--svg", text], 1, "will not be overwritten"),
        (["--svg", model / "model.safetensors"], 1, "a model file"),
    ]:
        result = quality(inputs, *flags, expect=status)
        assert words in result.stderr and result.stdout == ""
    assert text.read_bytes() == before
    assert "-f" in execute("offload-bench", "quality", "-m", model, expect=2).stderr
