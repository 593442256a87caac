"""MTP heads as llama.cpp's converter writes them: within the model, or in a file of their own."""

import pytest
from converted_gguf import Converter
from draft_heads import HEAD_FAMILIES, write_with_head
from family_support import publish
from head_support import check_head
from mock_hub import REPOSITORY, MockHub
from source_packages import llama_cpp
from support import evaluate, offload_run


@pytest.fixture
def convert(tmp_path, recorded_model):
    # The converter keeps state between conversions, which goes wrong where one family follows another.
    converter = Converter(llama_cpp())

    def write(family, mtp):
        folder = tmp_path / f"{family}-{mtp}"
        folder.mkdir()
        published = publish(folder, recorded_model(family)).model
        checkpoint = write_with_head(published, folder / "with-head", family, for_llama_cpp=True)
        return converter.convert(checkpoint, folder / ("mtp-m.gguf" if mtp == "only" else "m.gguf"), mtp=mtp)

    return write


@pytest.mark.parametrize("family", HEAD_FAMILIES)
def test_a_head_within_the_model_or_beside_it(convert, family):
    check_head(family, convert(family, "with"))
    check_head(family, convert(family, "without"), convert(family, "only"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe", pytest.param("qwen4_exp", marks=pytest.mark.thorough)])
def test_on_the_simulated_gpu(convert, family):
    program = "tests/gpu/simulator/head-driver-sim"
    check_head(family, convert(family, "with"), program=program, device="cuda", tolerance=0.05)


def test_the_flags_that_name_a_head(tmp_path, convert):
    model, head = convert("qwen3_next", "without"), convert("qwen3_next", "only")
    flags = ("-n", 12, "--ignore-eos")
    assert evaluate(tmp_path, model, [5, 6], *flags, "-md", head).stats["drafted_tokens"] >= 4
    foreign = offload_run("-m", model, "--tokens", "5,6", *flags, "--draft-head", convert("glm4_moe", "only"))
    assert "not GGUFs of one architecture" in foreign.stderr
    assert "it has no MTP head" in offload_run("-m", model, "--tokens", "5,6", *flags, "--draft-head", model).stderr
    assert "absent.gguf" in offload_run("-m", model, "--tokens", "5", "--draft-head", "absent.gguf", expect=1).stderr


def test_the_nearest_head_is_downloaded_with_the_model(tmp_path, convert):
    files = {"Q4/m-Q4_K_M.gguf": convert("qwen3_next", "without").read_bytes()}
    files["mtp-m-Q4_0.gguf"] = convert("qwen3_next", "only").read_bytes()
    files |= {name: b"not wanted" for name in ("mtp-m-BF16.gguf", "Q8/mtp-m-Q4_K_M.gguf", "dflash-m-Q4_K_M.gguf")}

    def run(home, *flags):
        model, environment = f"hf:{REPOSITORY}", hub.environment(tmp_path / home)
        outcome = evaluate(tmp_path, model, [5, 6], "-n", 12, "--ignore-eos", *flags, env=environment)
        return outcome.stats["drafted_tokens"], {path.name for path in (tmp_path / home).rglob("*.gguf")}

    hub = MockHub()
    try:
        hub.publish(files)
        assert run("plain", "--draft", "off") == (0, {"m-Q4_K_M.gguf"})
        assert run("drafting")[1] == {"m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf"}
    finally:
        hub.close()
    assert run("drafting")[0] >= 4
