"""The quantised KV cache, against a numpy model of docs/reference/file-formats.md."""

import functools
import hashlib
import json
import re
import subprocess

import numpy as np
import pytest
from support import BUILD, ROOT, assert_rows_close, evaluate, execute, id_list, offload_run, row_errors

# The flag, its offload_kv_type, and the bits of keys and of values.
SETTINGS = [
    (("--kv-type", "q8_0"), 2, 8, 8),
    (("--kv-bits", "3"), 4, 3, 3),
    (("--kv-bits", "3.5"), 5, 3, 4),
    (("--kv-bits", "4"), 6, 4, 4),
]
each_setting = pytest.mark.parametrize("flag, number, key_bits, value_bits", SETTINGS)
KV_F32, HEADER_BYTES, LAYERS, KV_HEADS, HEAD_SIZE = 1, 40, 4, 2, 64
PAGE = 64
SIMULATED = "tests/gpu/simulator/offload-run-sim"


@pytest.fixture
def reference(recorded_model):
    """It has the LAYERS, KV_HEADS and HEAD_SIZE above."""
    return recorded_model("qwen3_moe")


@functools.cache
def lloyd_max(bits):
    """Lloyd's iteration over a finely sampled normal density."""
    edges = np.linspace(-9, 9, 360_001)
    x = (edges[1:] + edges[:-1]) / 2
    mass, moment = (np.append(0, np.cumsum(x**power * np.exp(-x * x / 2))) for power in (0, 1))
    levels = np.linspace(-2, 2, 2**bits)
    for _ in range(1500):
        bounds = np.concatenate([[-9], (levels[1:] + levels[:-1]) / 2, [9]])
        levels = np.diff(np.interp(bounds, edges, moment)) / np.diff(np.interp(bounds, edges, mass))
    return levels


def rotation(side, size):
    digest = np.frombuffer(hashlib.sha512(f"offload {side}".encode()).digest(), np.uint8)
    signs = 1 - 2.0 * np.unpackbits(digest, bitorder="little")[:size]
    return functools.reduce(np.kron, [[[1, 1], [1, -1]]] * (size.bit_length() - 1)) * signs / np.sqrt(size)


def quantise(rows, side, bits):
    """Gives each row's stored bytes, and the values that they stand for."""
    if bits == 8:
        runs = rows.reshape(len(rows), -1, 32)
        scales = np.abs(runs).max(axis=2) / np.float32(127)
        codes = np.rint(runs / scales[..., None]).astype(np.int8)
        packed = codes.reshape(rows.shape).view(np.uint8)
        values = codes * scales.astype("<f2")[..., None].astype(float)
    else:
        matrix, levels = rotation(side, rows.shape[1]), lloyd_max(bits)
        rotated = rows @ matrix.T
        power = np.mean(rotated**2, axis=1, keepdims=True)
        widths = np.arange(12, 28)[:, None, None] / 20 * np.sqrt(power)
        trials = np.searchsorted((levels[1:] + levels[:-1]) / 2, rotated / widths)
        cosines = (rotated * levels[trials]).sum(axis=2) / np.linalg.norm(levels[trials], axis=2)
        codes = trials[cosines.argmax(axis=0), np.arange(len(rows))]
        scales = power / np.mean(rotated * levels[codes], axis=1, keepdims=True)
        packed = np.packbits((codes[..., None] >> np.arange(bits) & 1).reshape(len(rows), -1), 1, bitorder="little")
        values = scales.astype("<f2") * levels[codes] @ matrix
    return np.hstack([scales.astype("<f2").view(np.uint8), packed]), values.reshape(rows.shape)


@pytest.mark.parametrize("path", ["kernels/types/kv_types.c", "docs/reference/file-formats.md"])
def test_codebooks_are_lloyd_max(path):
    stated = [float(number) for number in re.findall(r"(?<![-\d])\d\.\d{6}", (ROOT / path).read_text())]
    computed = np.concatenate([lloyd_max(bits)[2 ** (bits - 1) :] for bits in (2, 3, 4)])
    np.testing.assert_allclose(stated, computed, atol=1e-6)


def calibrate(first_page, query_powers, theta, tokens):
    """Gives the balance and each token's centre. The arguments have a head's channels last, and the heads before."""

    def normalised(powers):
        powers = powers / powers.mean(axis=-1, keepdims=True)
        return (powers + np.roll(powers, HEAD_SIZE // 2, axis=-1)) / 2

    keys = first_page.astype(np.float16).astype(float)
    balance = ((normalised(query_powers.sum(axis=0)) + 0.02) / (normalised(keys.var(axis=0)) + 0.1)) ** 0.25
    angles = (np.arange(tokens) // PAGE * PAGE)[:, None, None] * theta ** -np.linspace(0, 1, HEAD_SIZE // 2, False)
    real, imaginary = np.split(keys.mean(axis=0), 2, axis=-1)
    means = (real + 1j * imaginary) * np.exp(1j * angles)
    matrix = rotation("keys", HEAD_SIZE)
    centres = (np.concatenate([means.real, means.imag], axis=-1) * balance @ matrix.T).astype(np.float16)
    return balance, centres @ matrix


def rope_theta(reference):
    return json.loads((reference.model / "config.json").read_text())["rope_parameters"]["rope_theta"]


def first_layer_saved(reference, number, tokens):
    """Its bytes and those of its calibration. No later layer would do: their inputs depend on the cache."""
    command = [BUILD / "tests/drivers/state-driver", reference.model, *map(str, [number, *tokens])]
    state = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout
    return np.frombuffer(state, np.uint8, offset=HEADER_BYTES).reshape(LAYERS, -1)[0]


@pytest.mark.parametrize("number, key_bits, value_bits", [(3, 2, 2), *(setting[1:] for setting in SETTINGS)])
def test_saved_bytes_are_as_specified(reference, number, key_bits, value_bits):
    tokens = reference.tokens * 2
    exact = first_layer_saved(reference, KV_F32, tokens).view("<f4").reshape(-1, 2, KV_HEADS, HEAD_SIZE)
    keys, values = exact[:, 0].copy(), exact[:, 1]
    saved = first_layer_saved(reference, number, tokens)
    if key_bits < 8:
        sample_bytes, page_bytes = 8 * keys[0].nbytes, PAGE * exact[0].nbytes // 2
        saved, used, samples, page = np.split(saved, len(saved) - np.cumsum([page_bytes, sample_bytes, 4])[::-1])
        page = page.view("<f2").reshape(PAGE, *exact.shape[1:])
        assert used.view("<u4") == 1 and np.array_equal(page[:, 0], keys[:PAGE].astype(np.float16))
        np.testing.assert_allclose(page[:, 1], values[:PAGE] @ rotation("values", HEAD_SIZE).T, rtol=1e-3, atol=1e-5)
        powers = samples.view("<f4").reshape(keys[:8].shape)
        balance, centres = calibrate(keys[:PAGE], powers, rope_theta(reference), len(tokens))
        keys[PAGE:] = (keys * balance - centres)[PAGE:]
    keys, _ = quantise(keys.reshape(-1, HEAD_SIZE), "keys", key_bits)
    values, _ = quantise(values.reshape(-1, HEAD_SIZE), "values", value_bits)
    expected = np.hstack([keys.reshape(len(exact), -1), values.reshape(len(exact), -1)])
    # Rounding may put a rare value on the other side of a boundary.
    assert np.mean(saved != expected.ravel()) < 1e-3


def as_cached(queries, keys, values, theta, key_bits, value_bits):
    """Gives what the cache makes of the keys and values. Each array is tokens x heads x HEAD_SIZE."""

    def stored(rows, side, bits):
        return quantise(rows.reshape(-1, HEAD_SIZE), side, bits)[1].reshape(rows.shape)

    if key_bits == 8:
        return stored(keys, "keys", 8), stored(values, "values", 8)
    powers = np.square(queries[7:PAGE:8]).reshape(8, KV_HEADS, -1, HEAD_SIZE).sum(axis=2)
    balance, centres = calibrate(keys[:PAGE], powers, theta, len(keys))
    cached_keys = (stored(keys * balance - centres, "keys", key_bits) + centres) / balance
    cached_values = stored(values, "values", value_bits)
    matrix = rotation("values", HEAD_SIZE)
    cached_keys[:PAGE] = keys[:PAGE].astype(np.float16)
    cached_values[:PAGE] = (values[:PAGE] @ matrix.T).astype(np.float16) @ matrix
    return cached_keys, cached_values


@pytest.mark.reference
@each_setting
def test_logits_match_transformers_over_the_numpy_cache(reference, tmp_path, flag, number, key_bits, value_bits):
    import torch
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend(module, queries, keys, values, *rest, **named):
        rows = (tensor[0].transpose(0, 1).numpy() for tensor in (queries, keys, values))
        cached = as_cached(*rows, rope_theta(reference), key_bits, value_bits)
        keys, values = (torch.from_numpy(array).float().transpose(0, 1)[None] for array in cached)
        return sdpa_attention_forward(module, queries, keys, values, *rest, **named)

    transformers.AttentionInterface.register("quantised", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        reference.model, dtype=torch.float32, attn_implementation="quantised"
    )
    with torch.no_grad():
        expected = model(torch.tensor([reference.tokens])).logits[0].numpy()
    errors = row_errors(evaluate(tmp_path, reference.model, reference.tokens, *flag).logits, expected)
    # One code that rounds the other way disturbs all later tokens, though less than quantising does.
    loss = np.median(row_errors(reference.logits, expected)[PAGE:])
    assert errors[0 if key_bits == 8 else PAGE :].min() < loss / 20
    assert_rows_close(errors, loss / 3, strays=0.1)


@pytest.mark.parametrize("flag", [setting[0] for setting in SETTINGS])
def test_threads_slots_and_chunks_change_no_bit(reference, tmp_path, flag):
    first, *later = (
        evaluate(tmp_path, reference.model, reference.tokens * 6, "-n", 4, "--ignore-eos", *flag, *others).logits
        for others in [("-t", 1), ("-t", 3, "--cache-slots", 5, "-b", 37), ("-t", 40, "-b", PAGE)]
    )
    assert all(logits.tobytes() == first.tobytes() for logits in later)


def planned_cache(model, *flags):
    plan = offload_run("-m", model, "--plan", "-c", 1 << 18, "--mem", "1G", *flags).stdout
    return float(re.search(r"KV cache +([\d.]+) MiB", plan)[1])


@each_setting
def test_the_plan_counts_small_pages(reference, tmp_path, flag, number, key_bits, value_bits):
    row_bytes = [HEAD_SIZE * bits // 8 + (4 if bits == 8 else 2) for bits in (key_bits, value_bits)]
    least = LAYERS * KV_HEADS * sum(row_bytes) / 4
    # A slab is sized for an expert and leaves a remainder after its pages, so the plan gets wider experts.
    config = json.loads((reference.model / "config.json").read_text()) | {"moe_intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert least <= planned_cache(tmp_path, *flag) < 1.3 * least


def test_the_last_flag_wins(reference, tmp_path):
    def logits(*flags):
        return evaluate(tmp_path, reference.model, reference.tokens[:8], *flags).logits.tobytes()

    q8_0, four = ("--kv-type", "q8_0"), ("--kv-bits", 4)
    assert logits(*q8_0, *four) == logits(*four) != logits(*q8_0) == logits(*four, *q8_0)
    assert "takes 3|3.5|4" in offload_run("-m", reference.model, "--kv-bits", 5, expect=2).stderr


@pytest.mark.parametrize(
    "size, flag, remedy", [(96, "--kv-bits 3.5", "q8_0"), (16, "--kv-bits 3", "f16"), (16, "--kv-type q8_0", "f16")]
)
def test_unfit_head_sizes_are_refused(tiny_model, size, flag, remedy):
    model = tiny_model("qwen3_moe", head_dim=size).model
    message = offload_run("-m", model, "--tokens", 1, *flag.split(), expect=1).stderr
    assert f"{flag} needs a head size" in message
    assert f"is {size}; use --kv-type {remedy}" in message


@pytest.mark.slow
@pytest.mark.skipif(not (BUILD / SIMULATED).exists(), reason="this build has no CUDA simulator")
def test_the_simulated_gpu_calibrates_as_the_cpu_does(reference, tmp_path):
    tokens = reference.tokens[: PAGE + 12]
    flags = ("--tokens", id_list(tokens), "-n", 0, "-c", 128, "-b", 50, "--kv-bits", 3, "--no-profile")
    notes = execute(
        SIMULATED, "-m", reference.model, *flags, "--device", "cuda", "--logits-out", tmp_path / "gpu"
    ).stderr
    assert "and the head" in notes
    on_gpu = np.fromfile(tmp_path / "gpu", "<f4").reshape(len(tokens), -1)
    on_cpu = evaluate(tmp_path, reference.model, tokens, "--kv-bits", 3).logits
    loss = np.median(row_errors(on_cpu, reference.logits[: len(tokens)])[PAGE:])
    assert np.median(row_errors(on_gpu, on_cpu)[PAGE:]) < loss / 2


def test_two_bits_are_refused(reference):
    assert "unusable" in offload_run("-m", reference.model, "--tokens", 1, "--kv-bits", 2, expect=2).stderr
