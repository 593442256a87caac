"""Windowed layers keep only their window, and sessions with windows or latent caches can stop and go back."""

import subprocess

import pytest
from family_support import check, transformers_reference
from support import BUILD, execute, unsanitized

SMALL = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2)
WINDOWS = [65, *(pytest.param(window, marks=pytest.mark.slow) for window in (1, 150))]


def windowed(tiny_model, window, kinds=("sliding_attention", "full_attention")):
    return tiny_model(
        "muse_glimmer", 0, **SMALL, num_key_value_heads=1, head_dim=16, sliding_window=window, layer_types=list(kinds)
    )


@pytest.mark.parametrize("window", WINDOWS)
def test_chunks_much_longer_and_shorter_than_the_window(tmp_path, tiny_model, window):
    saved = windowed(tiny_model, window)
    reference = transformers_reference(saved.model, saved.tokens * 12)
    for chunk in 1, 64, 129, 577, 1152:
        check(tmp_path, reference, "-b", chunk)


def test_only_the_window_is_saved(tiny_model):
    model = windowed(tiny_model, 20, ["sliding_attention"] * 2).model
    state = subprocess.check_output([BUILD / "tests/drivers/state-driver", model, "0", *["5"] * 200])
    header, layers, row_bytes = 40, 2, 16 * 2
    assert len(state) == header + layers * 19 * 2 * row_bytes


@unsanitized
def test_a_long_context_needs_no_memory_beyond_the_window(tmp_path, tiny_model):
    # Every token's keys and values would take 512 MB.
    check(tmp_path, windowed(tiny_model, 20, ["sliding_attention"] * 2), "-c", 2_000_000, "-b", 8, "--mem", "64M")


def walk(reference):
    return map(int, execute("tests/drivers/walk-driver", reference.model).stdout.split())


@pytest.mark.parametrize("window", WINDOWS)
def test_a_random_walk_with_a_window(tiny_model, window):
    cancels, truncations, refusals, restores = walk(windowed(tiny_model, window))
    assert min(cancels, truncations, restores) >= 5 and refusals > 0


@pytest.mark.slow
def test_a_random_walk_with_a_latent_cache(tiny_model):
    sizes = dict(kv_lora_rank=32, q_lora_rank=32, qk_nope_head_dim=8, v_head_dim=8, num_key_value_heads=2)
    cancels, truncations, refusals, restores = walk(
        tiny_model("deepseek_v3", 0, **SMALL, **sizes, first_k_dense_replace=2)
    )
    assert min(cancels, truncations, restores) >= 5 and refusals == 0
