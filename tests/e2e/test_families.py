"""The families with latent attention, windows or sigmoid routers, against transformers."""

import pytest
from family_support import SEEDS, check_checkpoint, check_gguf

FAMILIES = ["deepseek_v2", "deepseek_v3", "glm4_moe", "minimax_m2", "gpt_oss", "gemma4", "muse_glimmer"]


@pytest.mark.parametrize("name", ["deepseek_v2_lite", "deepseek_v2_grouped", *FAMILIES[1:]])
def test_converted_gguf(tmp_path, gguf_fixture, name):
    check_gguf(tmp_path, gguf_fixture(name))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoint(tmp_path, tiny_model, family, seed):
    check_checkpoint(tmp_path, tiny_model(family, seed))
