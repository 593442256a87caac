"""offload-bench hits, and through it the cache policies on routing traces of real models."""

import json
import random
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import zstandard
from support import EMULATOR, MIB, ROOT, evaluate, execute, shared, unsanitized

GRANITE = ROOT / "bench/traces/granite-1b.trace.zst"
POLICIES = ["lfu", "lfu-aged", "lfu-plain", "lru", "arc", "s3-fifo"]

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
    rows = results(textbook, "--slots", "1000,49%,3,12.5%", "--policy", "belady")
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
        (["--slots", "2X"], "'2X' is neither"),
        (["--slots", "2G"], "give --expert-size"),
        (["--vram", "0"], "--vram: '0' is neither"),
        (["--disk-speed", "3"], "give --expert-size"),
        (["--disk-speed", "0"], "above 0"),
        (["--prefer-cached", "1.5"], "from 0 to 1"),
        (["--chart", "time"], "goes with --svg"),
        (["--policy", "lru:layers"], "'lru:layers' is not one of"),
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
        ([textbook, "--prefetch"], "pages.trace has no guesses"),
        ([textbook, "--prefer-cached", 1], "pages.trace has no router scores"),
        ([textbook, "--policy", tmp_path / "absent.so"], "absent.so"),
        ([tmp_path], "cannot read"),
        ([textbook, "--svg", tmp_path / "no/folder.svg"], "cannot write"),
    ]:
        done = run(*arguments)
        assert done.returncode == 1 and words in done.stderr


def written(tmp_path, header, *lines):
    path = tmp_path / "written.trace"
    path.write_text("\n".join([f"# offload-trace 2 model=made-up {header}", *lines]))
    return path


def misses(*arguments):
    return [row["misses"] for row in results(*arguments)]


def test_the_readmes_command_runs_in_a_bare_clone():
    command = next(line for line in (ROOT / "README.md").read_text().splitlines() if "offload-bench hits " in line)
    table = execute("offload-bench", *command.split()[1:], cwd=ROOT).stdout
    assert "300 decoded tokens" in table and "MB/token" in table and table.count("belady") == 2


def granite_keys():
    """The first 20,000 uses of the Granite trace, as one stream."""
    with zstandard.open(GRANITE, "rt") as packed:
        tokens = [line.split("\t")[1:] for line in packed.read().splitlines()[1:]]
    cells = [(layer, cell.partition(";")[0]) for token in tokens for layer, cell in enumerate(token)]
    return [layer * 32 + int(expert) for layer, cell in cells for expert in cell.split(",")][:20_000]


# The misses of libCacheSim 0.3.5 on granite_keys(), by the number of slots.
OUTSIDE_SIZES = [25, 100, 250, 400, 600]
OUTSIDE_MISSES = {"arc": [20000, 20000, 10109, 6003, 1710], "s3-fifo": [18697, 16894, 10315, 5577, 1689]}


@pytest.mark.parametrize("policy", OUTSIDE_MISSES)
def test_baselines_miss_as_libcachesims_do(tmp_path, policy):
    trace = write_trace(tmp_path / "keys.trace", [("d", [[key]]) for key in granite_keys()], 24 * 32)
    assert misses(trace, "--policy", policy, "--slots", ",".join(map(str, OUTSIDE_SIZES))) == OUTSIDE_MISSES[policy]


@pytest.mark.reference
@pytest.mark.parametrize("policy", OUTSIDE_MISSES)
def test_the_recorded_misses_are_libcachesims(policy):
    import libcachesim

    keys = granite_keys()
    for slots, expected in zip(OUTSIDE_SIZES, OUTSIDE_MISSES[policy], strict=True):
        cache = {"arc": libcachesim.ARC, "s3-fifo": libcachesim.S3FIFO}[policy](slots, hashpower=12)
        assert sum(not cache.get(libcachesim.Request(obj_id=key + 1)) for key in keys) == expected


def test_no_policy_beats_belady_with_the_same_pools():
    """Of the sizes, 10 slots leave some layers none, and 100 give each fewer than it uses at once."""
    for suffix in "", ":layer":
        names = ",".join(name + suffix for name in [*POLICIES, "belady"])
        rows = results(GRANITE, "--slots", "10,100,300,100%", "--policy", names)
        for slots in 10, 100, 300, 768:
            *others, belady = (row["misses"] + row["prompt_misses"] for row in rows if row["slots"] == slots)
            assert belady <= min(others)
            assert slots < 768 or set(others) == {belady}


@pytest.mark.parametrize("policy", [*POLICIES[1:], "belady"])
def test_a_cache_split_by_layer_is_a_cache_for_each_layer(tmp_path, policy):
    tokens = topic(1, "d", 100, 0) + topic(2, "d", 100, 4)
    whole = write_trace(tmp_path / "whole.trace", tokens, 12)
    (split,) = results(whole, "--slots", 6 * 4 + 2, "--policy", f"{policy}:layer", "--per-layer")
    for layer, slots in enumerate([5, 5, 4, 4, 4, 4]):
        alone = write_trace(tmp_path / "alone.trace", [(mark, [routes[layer]]) for mark, routes in tokens], 12)
        assert results(alone, "--slots", slots, "--policy", policy)[0]["hit_rate"] == split["layer_hit_rates"][layer]


def test_aged_frequency_has_a_half_life_of_twelve_tokens(tmp_path):
    """Expert 0 has long been used, and then only 1 is, until 2 takes the slot of the one that is worth less."""
    for idle, keeps_the_old in (11, True), (13, False):
        pages = [0] * 200 + [1] * idle + [2, 0]
        trace = write_trace(tmp_path / "aged.trace", [("d", [[page]]) for page in pages], 3)
        assert misses(trace, "--slots", 2, "--policy", "lfu-aged,lfu-plain") == [3 if keeps_the_old else 4, 3]


def test_an_expert_named_twice_is_one_use(tmp_path):
    trace = write_trace(tmp_path / "twice.trace", [("d", [ids]) for ids in ([1, 1], [1, 2], [2, 2], [3, 3])], 4)
    rows = results(trace, "--slots", 2, "--policy", ",".join([*POLICIES, "belady"]))
    assert {(row["misses"], row["hit_rate"]) for row in rows} == {(3, 0.4)}


def test_bytes_and_speed_follow_each_layers_size(tmp_path):
    """The first layer misses once in four tokens, and the second every time."""
    header = "layers=2 experts=4 top_k=1 expert_bytes=1000000,3000000"
    trace = written(tmp_path, header, *(f"d\t0\t{expert}" for expert in range(4)))
    (row,) = results(trace, "--slots", "7M", "--policy", "lru", "--disk-speed", 0.5, "--resident-speed", 100)
    assert (row["slots"], row["bytes_per_token"]) == (3, 3.25e6)
    assert row["decode_tok_s"] == pytest.approx(1 / (0.0065 + 0.01))
    (row,) = results(trace, "--slots", "7M", "--policy", "lru", "--expert-size", "1M")
    assert (row["slots"], row["bytes_per_token"]) == (7, 1.25 * MIB)
    table = run(trace, "--slots", 3, "--policy", "lru", "--per-layer").stdout
    assert [line.split() for line in table.splitlines()[-2:]] == [["0", "75.0%"], ["1", "0.0%"]]


def test_the_tiers_capacities_add(textbook):
    names = "lru,arc,belady"
    tiers = results(textbook, "--slots", 2, "--vram", 3, "--policy", names)
    assert [row["misses"] for row in tiers] == misses(textbook, "--slots", 5, "--policy", names)
    alone = results(textbook, "--slots", 3, "--policy", names)
    assert [row["vram_hit_rate"] for row in tiers] == [row["hit_rate"] for row in alone]


def test_a_passing_expert_does_not_displace_a_hot_one_from_vram(tmp_path):
    pages = [0] * 100 + [page for stray in range(1, 21) for page in (stray, 0, 0, 0, 0)]
    trace = write_trace(tmp_path / "hot.trace", [("d", [[page]]) for page in pages], 32)
    lfu, lru = results(trace, "--slots", 4, "--vram", 1, "--policy", "lfu,lru")
    assert (lfu["vram_hit_rate"], lru["vram_hit_rate"]) == (179 / 200, 159 / 200)


@pytest.mark.parametrize("policy", ["lfu", "lru", "arc"])
def test_guesses_are_prefetched_wasted_or_already_cached(tmp_path, policy):
    lines = ["d\t0,1;g=0,2", "d\t0,3;g=3,3", "d\t4,1;g=1,0", "d\t2,5"]
    trace = written(tmp_path, "layers=1 experts=8 top_k=2 expert_bytes=1000", *lines)
    plain, ahead = results(trace, "--slots", 8, "--policy", policy, "--prefetch")
    assert (plain["prefetch"], plain["misses"], plain["bytes_per_token"]) == (False, 6, 1500)
    assert (ahead["prefetch"], ahead["misses"], ahead["hit_rate"]) == (True, 3, 3 / 8)
    assert (ahead["prefetched_per_token"], ahead["wasted_per_token"], ahead["bytes_per_token"]) == (0.5, 0.25, 1500)


@pytest.mark.parametrize(("strength", "expected"), [(0.08, 4), (0.1, 3), (1, 3)])
def test_a_near_runner_up_replaces_a_miss_but_never_the_best_choice(tmp_path, strength, expected):
    """The log scores have a standard deviation of 0.62, and the cached runner-up 0 trails by 0.105."""
    trace = written(tmp_path, "layers=1 experts=8 top_k=2", "d\t0,1", "d\t2,3;r=0,1;s=4000,1000,900,900")
    done = run(trace, "--slots", 8, "--policy", "lru", "--prefer-cached", strength, "--json")
    exact, preferring = json.loads(done.stdout)
    assert (exact["misses"], preferring["misses"], preferring["swapped_share"]) == (4, expected, (4 - expected) / 4)
    assert "simulation" in done.stderr


def curves(trace, picture, chart, *flags):
    """Returns each curve's heights in percent, in the order of drawing."""
    results(trace, "--svg", picture, "--chart", chart, *flags)
    lines = ElementTree.parse(picture).findall(".//{*}polyline")
    return [[(370 - float(point.split(",")[1])) / 3.02 for point in line.get("points").split()] for line in lines]


def test_the_other_charts_plot_the_counts(tmp_path):
    """The first layer stays on one expert. The second does for 128 tokens, and then never repeats one."""
    tokens = [("d", [[0], [max(token - 127, 0)]]) for token in range(256)]
    trace, picture = write_trace(tmp_path / "change.trace", tokens, 200), tmp_path / "chart.svg"
    flags = ("--slots", 4, "--policy", "lru")
    assert curves(trace, picture, "layers", *flags) == [pytest.approx([99.6, 49.6], abs=0.1)]
    assert curves(trace, picture, "time", *flags) == [pytest.approx([75] + [100] * 31 + [50] * 32, abs=0.1)]
    whole, skewed, even = curves(trace, picture, "popularity", *flags)
    assert [whole[1], skewed[1], even[1]] == pytest.approx([100 * 386 / 512, 100, 100 * 129 / 256], abs=0.1)


def build_policy(folder, old="", new=""):
    """Builds the manual's example, with one piece of text replaced."""
    if EMULATOR:
        pytest.skip("the host's compiler cannot build for an emulated program")
    source = (ROOT / "docs/guide/hit-rates.md").read_text().split("```c\n")[1].split("```")[0]
    assert old in source
    (folder / "fifo.c").write_text(source.replace(old, new))
    flags = ["-O2", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{ROOT}/bench/hits"]
    subprocess.run(["cc", *flags, "fifo.c", "-o", "fifo.so"], cwd=folder, check=True)
    return folder / "fifo.so"


def test_the_manuals_policy_faults_as_fifo_does_in_the_textbook(textbook, tmp_path):
    policy = build_policy(tmp_path)
    assert misses(textbook, "--slots", 3, "--policy", f"{policy},{policy}:layer") == [15, 15]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("return victim;", "return incoming;", "not evictable"),
        ("return victim;", "return 1000000;", "not evictable"),
        ("return fifo;", "free(fifo); return NULL;", "could not create a cache of 3 slots"),
        ("OFFLOAD_POLICY_VERSION", "99", "version 99"),
        (".destroy = free,", "", "must set create, destroy"),
        ("offload_bench_policy", "other_name", "does not define offload_bench_policy"),
    ],
)
def test_a_faulty_policy_is_named(textbook, tmp_path, old, new, words):
    done = run(textbook, "--slots", 3, "--policy", build_policy(tmp_path, old, new))
    assert done.returncode == 1 and "fifo.so" in done.stderr and words in done.stderr


# A child's peak starts from its parent's, so the kernel is asked through a parent that is small.
PEAK_KIB = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@unsanitized
def test_only_belady_takes_more_memory_for_a_longer_trace():
    generator = random.Random(0)
    cells = [",".join(map(str, generator.sample(range(32), 16))) + ";g=1,2" for _ in range(400)]
    hundred = "".join("\t".join(["pd"[token % 2], *cells[token::100]]) + "\n" for token in range(100))

    def peak(tokens, policies):
        trace = "# offload-trace 2 model=a layers=4 experts=32 top_k=16\n" + hundred * (tokens // 100)
        flags = ("--slots", 100, "--prefetch", "--policy", policies)
        under = [sys.executable, "-S", "-c", PEAK_KIB]
        return int(execute("offload-bench", "hits", "/dev/stdin", *flags, under=under, input=trace).stdout)

    # The routes of the longer trace alone are 5 MB.
    assert peak(40_000, "lfu,arc") - peak(4000, "lfu,arc") < 1024
    assert peak(40_000, "belady") - peak(4000, "belady") > 4096


def detailed_tokens(trace):
    """Returns, for each decoded token and layer, the chosen experts under "" and each list under its letter."""

    def lists(cell):
        parts = (part.rpartition("=") for part in cell.split(";"))
        return {name: [int(number) for number in numbers.split(",")] for name, _, numbers in parts}

    return [[lists(cell) for cell in line.split("\t")[1:]] for line in trace.read_text().splitlines() if line[0] == "d"]


def record(folder, reference, *flags):
    trace = folder / "run.trace"
    cache = ("--cache-slots", 8, "--prefetch", "on", "--draft", "off", "--kv-type", "f32")
    flags = ("-n", 21, "--ignore-eos", *cache, "--trace-out", trace, *flags)
    return evaluate(folder, reference.model, reference.tokens[:8], *flags), trace


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "deepseek_v4"])
def test_details_change_nothing_and_replay(tmp_path, recorded_model, name):
    plain, trace = record(tmp_path, recorded_model(name))
    routes = detailed_tokens(trace)
    detailed, trace = record(tmp_path, recorded_model(name), "--trace-details")
    assert detailed.logits.tobytes() == plain.logits.tobytes()
    tokens = detailed_tokens(trace)
    assert [[{"": layer[""]} for layer in token] for token in tokens] == routes
    assert all(token[-1]["s"][len(token[-1][""]) - 1] == 1000 for token in tokens)
    exact, simulated = results(trace, "--slots", 8, "--policy", "lru", "--prefetch", "--prefer-cached", 1)
    assert simulated["misses"] < exact["misses"]
    stats = detailed.stats
    assert exact["misses"] / (1 - exact["hit_rate"]) == pytest.approx(
        stats["hits"] + stats["prefetched"] + stats["misses"]
    )


def test_the_recorded_size_is_that_of_the_checkpoints_experts(tmp_path, recorded_model):
    reference = recorded_model("qwen3_moe")
    with open(reference.model / "model.safetensors", "rb") as file:
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    spans = [tensor["data_offsets"] for name, tensor in tensors.items() if ".layers.1.mlp.experts.0." in name]
    header = record(tmp_path, reference)[1].read_text().partition("\n")[0]
    assert header.endswith(f" expert_bytes={sum(end - start for start, end in spans)}")


def test_rejected_drafts_leave_no_details(tmp_path, recorded_model):
    """The prompt is changed until the reply's first token continues a long match in it, which starts a draft."""
    reference = recorded_model("qwen3_moe")
    text, first = reference.tokens[:64], 0
    flags = ("--ignore-eos", "-c", 512, "--cache-slots", 8, "--prefetch", "on")
    for attempt in range(100):
        prompt, tried = [*text, first, *range(10 + attempt // 2, 70 + attempt // 2), *text], first
        first = int(evaluate(tmp_path, reference.model, prompt, *flags, "-n", 1).stdout)
        if first == tried:
            break
    tokens = {}
    for draft in "off", "auto":
        more = ("-n", 20, "--draft", draft, "--trace-details", "--trace-out", tmp_path / "run.trace")
        stats = evaluate(tmp_path, reference.model, prompt, *flags, *more).stats
        tokens[draft] = detailed_tokens(tmp_path / "run.trace")
    assert stats["drafted_tokens"] > stats["accepted_tokens"]
    for plain, drafted in zip(tokens["off"], tokens["auto"], strict=True):
        if "s" in drafted[0]:
            assert [layer["s"] for layer in drafted] == [layer["s"] for layer in plain]
        else:
            assert drafted == [{"": layer[""]} for layer in plain]


@pytest.mark.reference
def test_recorded_scores_are_those_of_transformers(tmp_path, recorded_model):
    import torch
    import transformers

    reference = recorded_model("qwen3_moe")
    outcome, trace = record(tmp_path, reference, "--trace-details")
    fed = reference.tokens[:8] + outcome.logits[7:-1].argmax(axis=1).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(reference.model, dtype=torch.float32)
    with torch.no_grad():
        logits = torch.stack(model(torch.tensor([fed]), output_router_logits=True).router_logits, dim=1)
    for token, expected in zip(detailed_tokens(trace), logits[8:], strict=True):
        for layer, scores in zip(token, expected.softmax(-1), strict=True):
            best = scores.topk(len(layer["s"]))
            assert layer[""] + layer["r"] == best.indices.tolist()
            ratios = 1000 * best.values / best.values[len(layer[""]) - 1]
            assert layer["s"] == pytest.approx(ratios.tolist(), rel=0.01, abs=1)
