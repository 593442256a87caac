"""offload-run and offload-bench as a user meets them."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from support import BUILD, ROOT, execute, offload_run, shared

GREEDY = ("--raw", "--temp", 0)


def test_text_goes_to_stdout_and_the_rest_to_stderr(demo_model, tmp_path):
    stats = tmp_path / "stats.json"
    result = offload_run(
        "-m", demo_model, *GREEDY, "-p", "abc", "-n", 9, "-n", 5, "--cache-slots=12", "--stats-json", stats
    )
    assert result.stdout == "defgh\n"
    assert "3 prompt tokens" in result.stderr.splitlines()[-1]
    figures = json.loads(stats.read_text())
    assert (figures["prompt_tokens"], figures["generated_tokens"], figures["cache_slots"]) == (3, 5, 12)
    promised = """load_s prefill_tok_s decode_tok_s prefill_bytes_read decode_bytes_read hits prefetched misses hit_rate
        prefetch_wasted disk_wait_s peak_rss_bytes io direct_io device cpu_level"""
    assert set(promised.split()) <= set(figures)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_prompt_file_is_read_exactly(demo_model, tmp_path, encoding):
    text = " café au lait\r\n\n"
    (tmp_path / "prompt.txt").write_bytes(text.encode(encoding))
    tokenize = ("-m", demo_model, "--raw", "--tokenize")
    ids = offload_run(*tokenize, "-f", tmp_path / "prompt.txt").stdout
    assert len(ids.split()) == len(text.encode()) and ids == offload_run(*tokenize, "-p", text).stdout


def test_a_piped_prompt(demo_model):
    assert offload_run("-m", demo_model, *GREEDY, "-n", 2, input="abc").stdout == "de\n"


def test_a_long_text_is_tokenized_before_the_model_opens(demo_model):
    result = offload_run("-m", demo_model, *GREEDY, "-c", 100, input="abc" * 7000, expect=1)
    assert "21000 tokens do not fit" in result.stderr


def test_the_chat_template_applies_unless_raw(demo_model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}k")
    chat = ("-m", demo_model, "-p", "hi", "--system", "be", "--chat-template-file", tmp_path / "chat.jinja")
    raw = offload_run("-m", demo_model, "--raw", "-p", "system:be;user:hi;k", "--tokenize")
    assert offload_run(*chat, "--tokenize").stdout == raw.stdout
    assert offload_run(*chat, "--temp", 0, "-n", 2).stdout == "lm\n"
    assert "no chat template" in offload_run("-m", demo_model, "-p", "a", "-n", 1).stderr


@pytest.mark.reference
def test_tokenize_needs_only_a_vocabulary():
    vocabulary = shared("public/vocab/ggml-vocab-llama-spm.gguf")
    assert offload_run("-m", vocabulary, "--raw", "--tokenize", "-p", "Hello world").stdout == "1 15043 3186\n"


def test_a_seed_repeats_a_run(recorded_gguf):
    run = ("-m", recorded_gguf("llama").model, "--tokens", "5, 6 7", "-n", 30, "--temp", 1.5)
    first, again, other = (offload_run(*run, "--seed", seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_the_models_own_sampling_and_end_token(recorded_model, tmp_path):
    folder = shutil.copytree(recorded_model("llama").model, tmp_path / "model")
    run = ("-m", folder, "--tokens", "5,6", "-n", 12)
    (folder / "generation_config.json").write_text("{}")
    greedy = offload_run(*run, "--temp", 0).stdout.split()
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [int(greedy[6])]}))
    assert offload_run(*run).stdout.split() == greedy[: greedy.index(greedy[6])]
    endless = offload_run(*run, "--ignore-eos").stdout.split()
    assert len(endless) == 12 and greedy[6] not in endless


def test_the_context_bounds_prompt_and_text(recorded_gguf):
    model = recorded_gguf("llama").model
    result = offload_run("-m", model, "--tokens", "1,2,3", "-c", 8)
    assert len(result.stdout.split()) == 6 and "end of the context" in result.stderr
    assert "raise -c" in offload_run("-m", model, "--tokens", "1,2,3", "-c", 2, expect=1).stderr


@pytest.mark.parametrize(
    "flags, status, words",
    [
        (["--frobnicate"], 2, "--frobnicate"),
        (["--mem"], 2, "needs a value"),
        (["--mem", "4X"], 2, "512M"),
        (["--mem", "-4G"], 2, "512M"),
        (["-t", "two"], 2, "whole number"),
        (["--top-p", "1.5"], 2, "from 0 to 1"),
        (["--io", "aio"], 2, "auto|uring|threads"),
        (["--tokens", "1,,2"], 2, "entry 2"),
        (["-p", "text"], 2, "only one of"),
        (["stray"], 2, "stray"),
        (["--chat-template", "chatml"], 2, "use --chat-template-file"),
        (["--tokens", "99999"], 1, "outside the model's vocabulary"),
        (["--device", "cuda:99"], 1, "--device cpu"),
        (["--stats-json", "/nonexistent/stats.json"], 1, "/nonexistent/stats.json"),
        (["--logits-out", "/dev/full"], 1, "/dev/full"),
        (["--stats-json", "/dev/full"], 1, "/dev/full"),
    ],
)
def test_mistakes_are_named(demo_model, flags, status, words):
    assert words in offload_run("-m", demo_model, "--tokens", 1, "-n", 1, *flags, expect=status).stderr


@pytest.mark.parametrize("size, expected", [("512M", 512 << 20), ("4G", 4 << 30), ("4GiB", 4 << 30), ("1.5g", 3 << 29)])
def test_sizes(demo_model, tmp_path, size, expected):
    offload_run("-m", demo_model, "--tokens", 1, "-n", 0, "--mem", size, "--stats-json", tmp_path / "stats.json")
    assert json.loads((tmp_path / "stats.json").read_text())["mem_bytes"] == expected


def test_a_mistake_destroys_no_file(demo_model, tmp_path):
    model, stats = shutil.copy(demo_model, tmp_path), tmp_path / "stats.json"
    assert "model file" in offload_run("-m", model, "--tokens", 1, "--logits-out", model, expect=1).stderr
    assert os.path.getsize(model) == demo_model.stat().st_size
    stats.write_text("earlier")
    offload_run(
        "-m", tmp_path / "absent", "--tokens", 1, "--stats-json", stats, "--trace-out", tmp_path / "new", expect=1
    )
    assert stats.read_text() == "earlier" and not (tmp_path / "new").exists()


def start_endless(model, *flags):
    command = [BUILD / "offload-run", "-m", model, "--raw", "-p", "a", "--ignore-eos", "-c", "60000", *flags]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert process.stdout.read(1)
    return process


def test_ctrl_c_keeps_the_statistics(demo_model, tmp_path):
    with start_endless(demo_model, "--stats-json", tmp_path / "stats.json") as process:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT
    assert 0 < json.loads((tmp_path / "stats.json").read_text())["generated_tokens"] < 50000


def test_a_closed_stdout_ends_the_run(demo_model):
    with start_endless(demo_model) as process:
        process.stdout.close()
        assert process.wait(timeout=60) == 1 and b"stdout" in process.stderr.read()


def test_bench_speed_accounts_for_a_token(demo_model):
    flags = ("-m", demo_model, "-p", "abcdef", "-n", 10, "--cache-slots", 12)
    figures = json.loads(execute("offload-bench", "speed", *flags, "--json").stdout)
    assert sum(figures["decode_ms"].values()) == pytest.approx(1000 / figures["decode_tok_s"], rel=1e-3)
    limit, alone = figures["limit_ms"], (figures["read_limit_ms"], figures["compute_limit_ms"])
    assert max(alone) - 1e-6 <= limit < sum(alone)
    assert figures["share_of_limit"] == pytest.approx(limit * figures["decode_tok_s"] / 1000, rel=1e-3)
    head_alone = (1 + figures["drift"]) * figures["decode_ms"]["head"]
    assert 0 < head_alone < figures["compute_limit_ms"]
    assert (figures["forks_per_token"] > 0) == (figures["threads"] > 1)
    assert "of the limit" in execute("offload-bench", "speed", *flags).stdout


def test_bench_disk_sweeps_sizes_and_depths(recorded_gguf):
    flags = (recorded_gguf("olmoe").model, "--seconds", 0.002, "--io", "threads")
    rows = json.loads(execute("offload-bench", "disk", *flags, "--json").stdout)
    assert {(row["read_bytes"], row["depth"]) for row in rows} >= {(128 << 10, 1), (1 << 20, 32)}
    assert all(row["io"] == "threads" and row["bytes_s"] > 0 for row in rows)
    assert "too small" in execute("offload-bench", "disk", ROOT / "LICENSE", expect=1).stderr
