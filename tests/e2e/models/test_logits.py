"""Every family's logits against transformers', from both formats."""

import json
import shutil

import numpy as np
import pytest
from family_support import EXACT, TOLERANCE, check
from suites import skip_on_this_machine
from support import FAMILIES, QUANTISED, Reference, assert_rows_close, evaluate, offload_run, row_errors


@pytest.mark.parametrize("chunk", [1, 2, 37, 96])
@pytest.mark.parametrize("family", FAMILIES)
def test_converted_gguf(tmp_path, gguf_fixture, family, chunk):
    check(tmp_path, gguf_fixture(family), "-b", chunk, "--cache-slots", 5)


@pytest.mark.parametrize("length", [1, 2, 17, 64, 65])
def test_short_prompts(tmp_path, recorded_gguf, length):
    whole = recorded_gguf("qwen2_moe")
    check(tmp_path, Reference(whole.model, whole.tokens[:length], whole.logits[:length]))


@pytest.mark.parametrize("seed", [102, 103])
@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_folder_as_saved_and_as_published(tmp_path, tiny_model, family, seed):
    import published_layout

    saved = tiny_model(family, seed)
    check(tmp_path, saved, "-b", 1)
    published_layout.respell(saved.model, tmp_path / "published")
    check(tmp_path, Reference(tmp_path / "published", saved.tokens, saved.logits), "-b", 37, "--cache-slots", 4)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


@pytest.mark.parametrize(
    "family, changes",
    [
        ("qwen3_moe", rope("yarn", factor=4.0, original_max_position_embeddings=1024)),
        ("llama", rope("linear", factor=2.5)),
        ("llama", {"attention_bias": True}),
        ("mixtral", {"sliding_window": 11}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 70}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "decoder_sparse_step": 1}),
        ("qwen2_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
        ("olmoe", {"clip_qkv": 0.8}),
        ("granitemoe", {"rms_norm_eps": 0.05}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_config_options(tmp_path, tiny_model, family, changes):
    check(tmp_path, tiny_model(family, 0, **changes), "-b", 29)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_sixteen_bit_shards(tmp_path, tiny_model, precision):
    import torch
    import transformers

    source = tiny_model("qwen3_moe", 102)
    model = transformers.AutoModelForCausalLM.from_pretrained(source.model, dtype=getattr(torch, precision))
    model.save_pretrained(tmp_path / "model", max_shard_size="300KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    widened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    with torch.no_grad():
        logits = widened(torch.tensor([source.tokens])).logits[0].numpy()
    check(tmp_path, Reference(tmp_path / "model", source.tokens, logits))


def test_tensors_at_odd_offsets_in_a_folder_with_an_awkward_config(tmp_path, recorded_model):
    source = recorded_model("mixtral")
    folder = shutil.copytree(source.model, tmp_path / "mödel folder")
    data = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    (folder / "model.safetensors").write_bytes(
        (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    )
    config = json.loads((folder / "config.json").read_text()) | {"limit": float("inf"), "huge": 10**30}
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    check(tmp_path, Reference(folder, source.tokens, source.logits))


@pytest.mark.parametrize("level", ["reference", "avx2", "avx512", "neon"])
@pytest.mark.parametrize("chunk", [1, 96])
def test_every_cpu_level(tmp_path, recorded_gguf, level, chunk):
    quantised = recorded_gguf(QUANTISED)
    flags = ("--cpu-level", level, "-b", chunk)
    trial = offload_run("-m", quantised.model, "--tokens", 1, "-n", 0, *flags, expect=None)
    if f"{level} is unavailable" in trial.stderr:
        assert trial.returncode == 1
        skip_on_this_machine(f"the processor lacks {level}")
    outcome = evaluate(tmp_path, quantised.model, quantised.tokens, *flags)
    assert outcome.stats["cpu_level"] == level
    assert_rows_close(row_errors(outcome.logits, quantised.logits), 0.2, strays=0.05)
    check(tmp_path, recorded_gguf("olmoe"), *flags)


@pytest.mark.parametrize("chunk", [1, 96])
def test_a_gguf_that_llama_cpp_quantised_and_split(tmp_path, gguf_fixture, chunk):
    reference = gguf_fixture("qwen3_moe_q4_k_m")
    outcome = evaluate(tmp_path, reference.model, reference.tokens, "-b", chunk)
    assert_rows_close(row_errors(outcome.logits, reference.logits), 0.2, strays=0.05)


def test_any_part_of_a_split_gguf_opens_all(tmp_path, recorded_gguf):
    reference = recorded_gguf(QUANTISED)
    first, *others = (evaluate(tmp_path, part, [5, 6]) for part in sorted(reference.model.parent.glob("*.gguf")))
    assert len(others) == 2
    assert all(np.array_equal(first.logits, other.logits) for other in others)


def test_the_default_half_precision_cache_stays_close(tmp_path, recorded_gguf):
    reference = recorded_gguf("llama")
    errors = row_errors(evaluate(tmp_path, reference.model, reference.tokens).logits, reference.logits)
    assert 1e-4 < errors.max() < 0.03


def test_generated_tokens_are_greedy_and_fed_back(tmp_path, recorded_gguf):
    reference = recorded_gguf("mixtral")
    prompt = reference.tokens[:10]
    decoded = evaluate(tmp_path, reference.model, prompt, "-n", 70, *EXACT)
    generated = [int(word) for word in decoded.stdout.split()]
    assert generated == decoded.logits[9:].argmax(axis=1).tolist() and len(generated) == 70
    prefilled = evaluate(tmp_path, reference.model, prompt + generated[:-1], *EXACT)
    assert row_errors(decoded.logits, prefilled.logits).max() < TOLERANCE
