"""offload-bench hits, and through it the cache policies on routing traces of real models."""

import json
import random
from xml.etree import ElementTree

import pytest
import zstandard
from support import execute, shared

# Percent at 5, 10, 25 and 50% of the experts, from the independent simulation that came with the traces.
LRU_AND_BELADY = {
    "qwen3-30b-mixed": ([0.0, 50.5, 79.3, 95.6], [56.2, 73.3, 90.7, 98.2]),
    "gpt-oss-120b": ([26.3, 47.5, 75.0, 90.8], [56.5, 71.1, 87.4, 94.4]),
    "kimi-linear": ([35.6, 54.2, 73.0, 87.1], [60.3, 71.6, 84.9, 91.2]),
    "deepseek-v2-lite": ([0.0, 24.2, 41.0, 66.9], [31.8, 46.8, 69.3, 87.3]),
    "olmoe": ([0.0, 0.0, 54.2, 81.9], [32.0, 52.6, 77.4, 92.8]),
}
SHORT_TRACES = ["gpt-oss-120b", "kimi-linear", "olmoe", "gemma4-26b-k6", "granite-3b", "qwen1.5-moe"]
LONG_TRACES = ["qwen3-30b-mixed", "qwen3-30b-prose", "deepseek-v2-lite", "gpt-oss-20b", "mixtral-8x7b"]


def run(*arguments):
    return execute("offload-bench", "hits", *arguments, expect=None)


def results(*arguments):
    done = run(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def percents(rows, policy):
    return [100 * row["hit_rate"] for row in rows if row["policy"] == policy]


def real_trace(name):
    return shared(f"traces/{name}.trace.zst")


def write_trace(path, tokens, experts, model="made-up"):
    """A token is its mark and a list of expert ids for each layer."""
    layers = tokens[0][1]
    lines = [f"# offload-trace 1 model={model} layers={len(layers)} experts={experts} top_k={len(layers[0])}"]
    lines += ["\t".join([mark, *(",".join(map(str, ids)) for ids in routes)]) for mark, routes in tokens]
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture
def textbook(tmp_path):
    """The page references of Silberschatz's Operating System Concepts."""
    pages = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]
    return write_trace(tmp_path / "pages.trace", [("d", [[page]]) for page in pages], 8, model="<A&B>")


@pytest.mark.reference
@pytest.mark.parametrize("name", SHORT_TRACES + [pytest.param(name, marks=pytest.mark.slow) for name in LONG_TRACES])
def test_real_traces(name):
    rows = results(real_trace(name), "--policy", "lfu,lru,belady")
    lfu, lru, belady = (percents(rows, policy) for policy in ("lfu", "lru", "belady"))
    assert len(lfu) == 4
    for ours, least, most in zip(lfu, lru, belady, strict=True):
        assert least - 0.5 <= ours <= most
    if name in LRU_AND_BELADY:
        assert lru == pytest.approx(LRU_AND_BELADY[name][0], abs=0.2)
        assert belady == pytest.approx(LRU_AND_BELADY[name][1], abs=0.2)
    if name == "qwen3-30b-mixed":
        assert lfu[1] >= 63.3 and lfu[2] >= 83.4


def test_three_frames_fault_as_in_the_textbook(textbook):
    rows = results(textbook, "--slots", "3", "--policy", "lru,belady")
    assert [(row["policy"], row["slots"], row["misses"], row["gap_closed"]) for row in rows] == [
        ("lru", 3, 12, 0),
        ("belady", 3, 9, 1),
    ]
    assert (rows[0]["trace"], rows[0]["hit_rate"], rows[0]["misses_per_token"]) == (str(textbook), 0.4, 0.6)
    table = run(textbook, "--slots", "3", "--policy", "belady").stdout.splitlines()
    assert table[2].split() == ["3", "37.5%", "belady", "55.0%", "0.5", "100%", "-"]


def test_sizes_are_floored_clamped_sorted_and_merged(textbook):
    rows = results(textbook, "--slots", "1000,49%,3,12.5%", "--policy", "lfu")
    assert [row["slots"] for row in rows] == [1, 3, 8]
    assert rows[-1]["misses"] == 6 and rows[-1]["gap_closed"] is None


def topic(seed, mark, count, first):
    """Six layers choose 2 of the 8 experts from `first` on, so a topic needs 48 slots."""
    generator = random.Random(seed)
    return [(mark, [generator.sample(range(first, first + 8), 2) for _ in range(6)]) for _ in range(count)]


@pytest.mark.parametrize("chunk", [7, 64, 4096])
def test_prefill_leaves_what_the_end_of_the_prompt_used(tmp_path, chunk):
    tokens = [token for first in range(0, 64, 8) for token in topic(first, "p", 60, first)] + topic(1, "d", 8, 56)
    trace = write_trace(tmp_path / "prompt.trace", tokens, 64)
    assert percents(results(trace, "--slots", 64, "-b", chunk), "lfu")[0] >= 98


def test_a_long_prompt_does_not_wreck_a_warm_cache(tmp_path):
    """The prompt stays on topic but for stray tokens, which between them touch every expert."""
    prompt = topic(2, "p", 600, 0)
    for index in range(0, 600, 5):
        prompt[index] = topic(index, "p", 1, 8 + index // 5 % 7 * 8)[0]
    trace = write_trace(tmp_path / "warm.trace", topic(1, "d", 100, 0) + prompt + topic(3, "d", 8, 0), 64)
    lfu, lru = results(trace, "--slots", 72, "-b", 4096, "--policy", "lfu,lru")
    assert lfu["misses"] == 48  # those of the cold start
    assert lru["misses"] > 48 + 24


def test_prefill_reads_each_expert_once_even_with_the_fewest_slots(tmp_path):
    trace = write_trace(tmp_path / "tight.trace", topic(1, "p", 100, 0) + topic(2, "d", 1, 0), 64)
    assert [row["prompt_misses"] for row in results(trace, "--slots", "2,20", "-b", 100, "--policy", "lfu")] == [48, 48]


@pytest.mark.reference
@pytest.mark.slow
def test_chunks_warm_the_cache_as_well_as_single_tokens(tmp_path):
    with zstandard.open(real_trace("qwen3-30b-prose"), "rt") as packed:
        lines = packed.read().splitlines()
    tokens = [line for line in lines if line.startswith("d")]
    marked = [("p" if index % 200 < 196 else "d") + line[1:] for index, line in enumerate(tokens)]
    trace = tmp_path / "prompts.trace"
    trace.write_text("\n".join([lines[0], *marked]))
    single, chunked = (percents(results(trace, "--policy", "lfu", "-b", chunk), "lfu") for chunk in (1, 512))
    assert all(ours >= theirs - 0.5 for ours, theirs in zip(chunked, single, strict=True))


@pytest.mark.parametrize("slots", ["3", "1,2,4,8"])
def test_svg_has_a_named_curve_for_each_policy(textbook, tmp_path, slots):
    picture = tmp_path / "hits.svg"
    rows = results(textbook, "--slots", slots, "--svg", picture, "--caption", "Pages & frames")
    svg = ElementTree.parse(picture)
    texts = [element.text for element in svg.findall(".//{*}text")]
    assert {"lfu", "lru", "lfu-plain", "belady", "Pages & frames"} <= set(texts)
    assert any("<A&B>" in text for text in texts)
    heights = [
        [float(point.split(",")[1]) for point in curve.get("points").split()] for curve in svg.findall(".//{*}polyline")
    ]
    assert len(heights) == 4
    for curve, policy in zip(reversed(heights), ("lfu", "lru", "lfu-plain", "belady"), strict=True):
        assert curve == pytest.approx([370 - 3.02 * percent for percent in percents(rows, policy)], abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--slots", "0"], "'0' is neither"),
        (["--slots", "101%"], "'101%' is neither"),
        (["--slots", "2.5"], "'2.5' is neither"),
        (["--slots", "4,"], "'' is neither"),
        (["--slots", "1%"], "give from 1 to 8 slots"),
        (["--policy", "lf"], "'lf' is not one of"),
        (["--chunk", "-1"], "--chunk takes a whole number from 1"),
        (["--svg"], "--svg needs a value"),
        (["--fast"], "no flag --fast"),
    ],
)
def test_wrong_usage(textbook, arguments, words):
    done = run(textbook, *arguments)
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr


def test_failures_name_the_file(textbook, tmp_path):
    damaged = tmp_path / "damaged.trace"
    damaged.write_text(textbook.read_text().replace("d\t4", "d\t8"))
    prompt_only = write_trace(tmp_path / "prompt.trace", topic(1, "p", 3, 0), 8)
    for arguments, words in [
        ([damaged], "damaged.trace: line 9: layer 0: '8'"),
        ([prompt_only], "prompt.trace has no decoded"),
        ([tmp_path / "absent"], "absent"),
        ([tmp_path], "cannot read"),
        ([textbook, "--svg", tmp_path / "no/folder.svg"], "cannot write"),
    ]:
        done = run(*arguments)
        assert done.returncode == 1 and words in done.stderr
