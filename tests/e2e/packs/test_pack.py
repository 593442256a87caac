"""What a pack holds, checked by a second reader, and that it runs as its source does."""

import json
import random
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import safetensors
from pack_reader import BLOCK, NO_EXPERT, Pack, padded
from pack_support import assert_same_logits, make_pack, offload_pack
from support import BUILD, FAMILIES, QUANTISED, ROOT, Reference, assert_rows_close, evaluate, offload_run

WIDE = {"hidden_size": 256, "moe_intermediate_size": 96, "num_hidden_layers": 2}


def folder_tensors(folder):
    return dict(pair for file in folder.glob("*.safetensors") for pair in safetensors.deserialize(file.read_bytes()))


def values(entry):
    data = np.frombuffer(entry.data, np.uint8).reshape(*entry.shape[:-1], -1)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[entry.type])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_packs_losslessly(tmp_path, recorded_model, family):
    reference = recorded_model(family)
    path = make_pack(reference.model, tmp_path / "model.pack")
    pack = Pack(path)
    assert pack.naming == 1 and pack.files["config.json"].data == (reference.model / "config.json").read_bytes()
    assert {name: (t.type, list(t.shape), t.data) for name, t in pack.tensors.items()} == {
        name: (t["dtype"], t["shape"], t["data"]) for name, t in folder_tensors(reference.model).items()
    }
    assert_same_logits(tmp_path, reference, path)


@pytest.mark.parametrize("name", [*FAMILIES, QUANTISED])
@pytest.mark.parametrize("flags", [[], ["--zstd"]])
def test_a_gguf_packs_losslessly(tmp_path, recorded_gguf, name, flags):
    reference = recorded_gguf(name)
    path = make_pack(reference.model, tmp_path / "model.pack", *flags)
    pack = Pack(path)
    parts = [gguf.GGUFReader(part) for part in sorted(reference.model.parent.glob("*.gguf"))]
    assert pack.naming == 0 and pack.files["header.gguf"].data == reference.model.read_bytes()[: parts[0].data_offset]
    assert {name: (t.type, t.shape, t.data) for name, t in pack.tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data.tobytes()) for part in parts for t in part.tensors
    }
    assert_same_logits(tmp_path, reference, path)
    offload_pack("--verify", path)


def test_each_expert_is_one_record_in_the_order_of_use(tmp_path, recorded_gguf):
    pack = Pack(make_pack(recorded_gguf(QUANTISED).model, tmp_path / "model.pack"))
    owners = [(s.layer, s.expert) for s in pack.segments]
    dense = owners.count((NO_EXPERT, NO_EXPERT))
    assert set(owners[:dense]) == {(NO_EXPERT, NO_EXPERT)} and owners[dense:] == sorted(owners[dense:])
    for layer, expert in set(owners[dense:]):
        stacks = [pack.tensors[f"blk.{layer}.ffn_{name}_exps.weight"] for name in ("gate", "up", "down")]
        matrices = [np.frombuffer(s.data, np.uint8).reshape(s.shape[0], -1)[expert].tobytes() for s in stacks]
        record = b"".join(matrix.ljust(padded(len(matrix)), b"\0") for matrix in matrices)
        assert pack.raw[pack.record(layer, expert)[0].offset :][: len(record)] == record
    assert max(s.length for s in pack.tensors["token_embd.weight"].segments) <= 4 * BLOCK


@pytest.mark.parametrize("io", ["auto", "threads"])
@pytest.mark.parametrize("flags", [["-t", 1, "--prefetch", "off"], ["-t", 3, "--prefetch", "on"], ["--preload"]])
def test_few_slots_give_the_same_answer(tmp_path, recorded_gguf, io, flags):
    reference = recorded_gguf("qwen3_moe")
    path = make_pack(reference.model, tmp_path / "model.pack", "--zstd")
    stats = assert_same_logits(tmp_path, reference, path, "--cache-slots", 6, "--io", io, *flags).stats
    assert stats["pack"]["checked_bytes"] > 0 and stats["pack"]["check_s"] > 0 and stats["pack"]["rereads"] == 0


@pytest.mark.threaded
@pytest.mark.parametrize("chunk", [1, 64])
def test_every_expert_that_is_read_is_checked(tmp_path, recorded_model, chunk):
    reference = recorded_model("qwen2_moe")
    path = make_pack(reference.model, tmp_path / "model.pack")
    expected = evaluate(tmp_path, reference.model, reference.tokens, "-b", chunk)
    outcome = evaluate(tmp_path, path, reference.tokens, "-b", chunk, "-t", 3, "--cache-slots", 8, "--prefetch", "off")
    assert np.array_equal(outcome.logits, expected.logits)
    assert outcome.stats["pack"]["checked_in_use_bytes"] >= outcome.stats["prefill_bytes_read"]


def test_zstd_keeps_only_the_segments_that_shrink(tmp_path, recorded_gguf):
    plain = make_pack(recorded_gguf("mixtral").model, tmp_path / "plain.pack")
    small = make_pack(plain, tmp_path / "small.pack", "--zstd")
    assert small.stat().st_size < 0.7 * plain.stat().st_size
    assert {s.codec for s in Pack(small).segments} == {0, 1}
    assert all((padded(s.stored_length) < padded(s.length)) == s.codec for s in Pack(small).segments)
    assert make_pack(small, tmp_path / "again.pack", "-t", 5).read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("longest", [3000, 40_000, 1 << 20])
def test_any_cut_of_another_writer_is_read(tmp_path, recorded_gguf, longest):
    reference, lengths = recorded_gguf("qwen2_moe"), random.Random(longest)
    ours, theirs = make_pack(reference.model, tmp_path / "ours.pack"), tmp_path / "theirs.pack"
    Pack(ours).write(theirs, lambda: lengths.randint(1, longest))
    offload_pack("--verify", theirs)
    assert_same_logits(tmp_path, reference, theirs, "--cache-slots", 8)
    assert make_pack(theirs, tmp_path / "again.pack").read_bytes() == ours.read_bytes()


def test_text_needs_nothing_but_the_pack(tmp_path, recorded_model):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = shutil.copytree(recorded_model("olmoe").model, tmp_path / "source")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())[:94]
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("[{{ messages[0].content }}]")
    path = make_pack(folder, tmp_path / "model.pack")
    shutil.rmtree(folder)
    assert offload_run("-m", path, "-p", "abc", "--tokenize").stdout.split() == [
        str(token) for token in tokenizer.encode("[abc]").ids
    ]
    assert "olmoe" in offload_run("-m", path, "--plan").stdout


def test_only_a_lossless_pack_shares_the_sources_profile(tmp_path, recorded_model):
    source = recorded_model("mixtral").model
    counts = []
    for model in source, make_pack(source, tmp_path / "a"), make_pack(source, tmp_path / "b", "--expert-type", "Q8_0"):
        offload_run("-m", model, "--tokens", "1,2,3", "-n", 8, "--ignore-eos")
        counts.append(sum(path.is_file() for path in (tmp_path / "xdg").rglob("*")))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize(
    ("wanted", "narrow", "error"),
    [("Q8_0", "Q8_0", 0.007), ("q6_k", "Q8_0", 0.02), ("Q5_K", "Q5_0", 0.045), ("Q4_K", "Q4_0", 0.09)],
)
def test_type_quantises_all_but_routers_and_norms(tmp_path, tiny_model, wanted, narrow, error):
    reference = tiny_model("qwen2_moe", **WIDE)
    source = Pack(make_pack(reference.model, tmp_path / "source.pack"))
    path = make_pack(reference.model, tmp_path / "model.pack", "--type", wanted)
    pack = Pack(path)
    for name, tensor in pack.tensors.items():
        original = source.tensors[name]
        if len(tensor.shape) == 1 or name.endswith(("mlp.gate.weight", "expert_gate.weight")) or tensor.shape[-1] % 32:
            assert (tensor.type, tensor.data) == (original.type, original.data), name
            continue
        assert tensor.type == (narrow if tensor.shape[-1] % 256 else wanted.upper()), name
        assert np.linalg.norm(values(tensor) - values(original)) < error * np.linalg.norm(values(original)), name
    assert {narrow, wanted.upper()} <= {tensor.type for tensor in pack.tensors.values()}
    logits = evaluate(tmp_path, path, reference.tokens).logits
    assert_rows_close(
        np.linalg.norm(logits - reference.logits, axis=1) / np.linalg.norm(logits, axis=1), 8 * error, strays=0.05
    )


def test_expert_type_applies_to_stacked_experts_alone(tmp_path, recorded_gguf):
    source = recorded_gguf(QUANTISED).model
    before = Pack(make_pack(source, tmp_path / "before.pack")).tensors
    assert "quantised already" in offload_pack(source, "-o", tmp_path / "a.pack", "--expert-type", "Q8_0").stderr
    for name, tensor in Pack(tmp_path / "a.pack").tensors.items():
        assert tensor.type == ("Q8_0" if "_exps" in name else before[name].type)
        assert np.abs(values(tensor) - values(before[name])).max() <= np.abs(values(tensor)).max() / 100
    both = Pack(make_pack(source, tmp_path / "b.pack", "--type", "Q8_0", "--expert-type", "Q4_0", "--zstd")).tensors
    types = [both[f"blk.0.{name}.weight"].type for name in ("attn_q", "ffn_up_exps", "ffn_gate_inp")]
    assert types == ["Q8_0", "Q4_0", "F32"]


@pytest.mark.parametrize(
    ("flags", "experts"), [(["Q4_K_M"], "Q4_K"), (["q5_k_s"], "Q5_K"), (["Q6_K_M", "--expert-type", "Q4_0"], "Q4_0")]
)
def test_a_mix_keeps_dense_weights_at_8_bits(tmp_path, recorded_model, flags, experts):
    source = recorded_model(QUANTISED).model
    mix = make_pack(source, tmp_path / "mix.pack", "--type", *flags)
    spelled_out = make_pack(source, tmp_path / "both.pack", "--type", "Q8_0", "--expert-type", experts)
    assert mix.read_bytes() == spelled_out.read_bytes()
    assert {"Q8_0", experts} <= {tensor.type for tensor in Pack(mix).tensors.values()}


def test_a_weight_that_is_not_finite_is_not_quantised(tmp_path, recorded_gguf):
    source = shutil.copy(recorded_gguf("mixtral").model, tmp_path / "nan.gguf")
    writable = gguf.GGUFReader(source, "r+")
    next(t for t in writable.tensors if t.name == "blk.1.ffn_down_exps.weight").data.flat[-1] = np.nan
    writable.data.flush()
    errors = offload_pack(source, "-o", tmp_path / "model.pack", "--type", "Q8_0", expect=1).stderr
    assert "blk.1.ffn_down_exps.weight" in errors and "not finite" in errors
    assert not list(tmp_path.glob("model.pack*"))


def test_the_demo_model_speaks_from_a_pack(tmp_path):
    subprocess.run([BUILD / "tests/drivers/demo-model", tmp_path / "demo.gguf"], check=True)
    path = make_pack(tmp_path / "demo.gguf", tmp_path / "demo.pack", "--zstd", "--type", "Q8_0")
    assert offload_run("-m", path, "--raw", "-p", "abc", "-n", 4, "--temp", 0).stdout == "defg\n"


def test_the_committed_version_1_pack_still_opens(tmp_path):
    """Never regenerate these files: they stand for the packs that users have."""
    folder = ROOT / "tests/data/pack-v1"
    reference = Reference.read(folder / "model.pack", folder)
    assert {segment.codec for segment in Pack(reference.model).segments} == {0, 1}
    offload_pack("--verify", reference.model)
    logits = evaluate(tmp_path, reference.model, reference.tokens, "--kv-type", "f32").logits
    assert np.abs(logits - reference.logits).max() < 1e-3
    assert json.loads(Pack(reference.model).files["config.json"].data)["model_type"] == "qwen3_moe"


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["model"],
        ["-o", "out"],
        ["model", "-o", "out", "--type", "Q3_K"],
        ["model", "-o", "out", "--expert-type", "Q4"],
        ["model", "-o", "out", *["--mirror", "copy"] * 8],
        ["--verify"],
        ["--verify", "model", "--zstd"],
    ],
)
def test_wrong_usage_exits_with_2(tmp_path, arguments):
    assert offload_pack(*arguments, expect=2, cwd=tmp_path).stderr and not list(tmp_path.iterdir())
