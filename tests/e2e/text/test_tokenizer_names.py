"""GGUFs that name their tokenizer in another way than llama.cpp's converter does today."""

import gguf
import pytest
from gguf_output import finish
from text_support import ADD_ENDS, decode, encode

NORMAL, CONTROL = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL


def write(path, architecture, model, preset, tokens, merges):
    """The first token is BOS, and the file says not to add it."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(preset)
    writer.add_token_list(["<bos>", *tokens])
    writer.add_token_types([CONTROL] + [NORMAL] * len(tokens))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_add_bos_token(False)
    finish(writer)
    return path


@pytest.mark.parametrize(
    "architecture, preset, pieces",
    [
        ("llama", "default", ["aB", "123", "4"]),
        ("gptoss", "default", ["a", "B", "123", "4"]),
        ("qwen35", "default", ["aB", "1", "2", "3", "4"]),
        ("glm-dsa", "glm5", ["aB", "123", "4"]),
        ("inkling2", "inkling2", ["a", "B", "123", "4"]),
        ("llama", "pixtral", ["a", "B", "1", "2", "3", "4"]),
        ("llama", "minicpm5", ["aB", "123", "4"]),
        ("llama", "seed-coder", ["aB", "1", "2", "3", "4"]),
    ],
)
def test_where_a_pre_tokenizer_cuts(tmp_path, architecture, preset, pieces):
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "aB", "12", "123", "1234"]
    model = write(tmp_path / "model.gguf", architecture, "gpt2", preset, tokens, ["a B", "1 2", "12 3", "123 4"])
    assert encode(model, ["aB1234"]) == [[1 + tokens.index(piece) for piece in pieces]]


@pytest.mark.parametrize("label", ["gemma4", "llama"])
def test_gemma4_goes_by_its_merges_and_begins_with_bos(tmp_path, label):
    """Ollama labels it "llama". SentencePiece would put a space in front, and join "ab" first."""
    tokens = ["▁", "a", "b", "c", "ab", "bc", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = write(tmp_path / "model.gguf", "gemma4", label, "gemma4", tokens, ["b c", "a b"])
    ids = [0] + [1 + tokens.index(piece) for piece in ("a", "bc", "▁", "<0xC3>", "<0xA9>")]
    assert encode(model, ["abc é"], ADD_ENDS) == [ids]
    assert decode(model, [ids[1:]]) == ["abc é"]
