"""The tokenizers against llama.cpp's recorded cases, Hugging Face tokenizers, tiktoken and sentencepiece."""

import base64
import functools
import json
import random
import unicodedata

import gguf
import pytest
from gguf_output import finish
from text_support import (
    ADD_ENDS,
    HUB_MODELS,
    PARSE_CONTROL,
    SHOW_CONTROL,
    TEXT_START,
    ask,
    decode,
    encode,
    hub_folder,
    public,
    run_driver,
)
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{KIMI_UPPER}*{KIMI_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        rf"[^\r\n\p{{L}}\p{{N}}]?{KIMI_UPPER}+{KIMI_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
WORDS = (
    "the The quick HTTPServer camelCase isn't WE'LL I'm 3.14159 1234567 ½ ² ٣٤٥ x=y+1; /* */ ... -- $5 _id "
    "naïve Äpfel straße e\u0301 a\u0323\u0307 \u212b ﬁ Привет Ελλάδα שלום مرحبا नमस्ते สวัสดี 안녕 \u1112\u1161\u11ab "
    "你好，世界。 日本語のテキスト、 ＡＢＣ 々 🦙 👩\u200d👧 🇫🇷 ▁ \x00 \x04 \x7f \ufffd \u180e \u200b"
)
SPACES = ["  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000", "\u0085", "\u2028", "\x1c"]
FRAGMENTS = WORDS.split(" ") + SPACES + [" "] * 25


def random_texts(seed, extra=(), count=300):
    """Mixed scripts and spacing, with stray characters from Unicode 3.2, on which every library agrees."""
    rng = random.Random(seed)

    def fragment():
        if rng.random() > 0.1:
            return rng.choice(extra if extra and rng.random() < 0.15 else FRAGMENTS)
        stray = chr(rng.randrange(0x3400))
        return "" if unicodedata.ucd_3_2_0.category(stray) == "Cn" else stray

    return ["".join(fragment() for _ in range(rng.randrange(30))) for _ in range(count)]


def assert_same_ids(model, texts, reference, flags=0):
    for text, ids in zip(texts, encode(model, texts, flags), strict=True):
        assert ids == reference(text), ascii(text)


def assert_matches_hugging_face(model, reference, seed=1):
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    texts = random_texts(seed, added + [text[:-1] for text in added])
    assert_same_ids(model, texts, lambda text: reference.encode(text).ids, ADD_ENDS | PARSE_CONTROL)
    return texts


def recorded_cases(name):
    texts = public(f"vocab/ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    rows = public(f"vocab/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    assert len(texts) == len(rows) > 40
    return texts, [[int(word) for word in row.split()] for row in rows]


@functools.cache
def read_ranks(name):
    lines = public(f"vocab/{name}.tiktoken").read_text().splitlines()
    return {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}


@functools.cache
def tokens_and_merges(name):
    """Spell a rank file as GPT-2 does, with a merge for each way to cut a token into two."""
    ranks, letters = read_ranks(name), gguf.vocab.bytes_to_unicode()
    spelled = {token: token.decode("latin-1").translate(letters) for token in ranks}
    merges = []
    for token in ranks:
        cuts = [(token[:i], token[i:]) for i in range(1, len(token)) if token[:i] in ranks and token[i:] in ranks]
        merges += [(spelled[a], spelled[b]) for a, b in sorted(cuts, key=lambda cut: ranks[cut[0]])]
    return list(spelled.values()), merges


def write_gguf(path, model, tokens, preset=None, merges=(), types=()):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    if preset:
        writer.add_tokenizer_pre(preset)
    writer.add_token_list(tokens)
    writer.add_token_types(list(types))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    finish(writer)
    return path


def save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def train(normalizer=None, splitter=None, **options):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=specials, max_token_length=12, show_progress=False)
    tokenizer.train_from_iterator(random_texts(99), trainer)
    return tokenizer


@pytest.mark.reference
@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "refact", "deepseek-llm"])
def test_recorded_gguf_cases(name):
    model = public(f"vocab/ggml-vocab-{name}.gguf")
    texts, rows = recorded_cases(name)
    assert encode(model, texts) == rows
    assert decode(model, rows, TEXT_START) == texts


@pytest.mark.reference
@pytest.mark.slow
def test_qwen_as_gguf_and_as_folder(tmp_path):
    tokens, merges = tokens_and_merges("qwen")
    reference = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    reference.normalizer = normalizers.NFC()
    reference.pre_tokenizer = pre.Sequence(
        [pre.Split(Regex(QWEN_PATTERN), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    reference.add_special_tokens(["<|im_end|>"])
    reference.add_tokens([AddedToken("<think>", normalized=False)])
    types = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]
    file = write_gguf(tmp_path / "qwen.gguf", "gpt2", [*tokens, "<|im_end|>", "<think>"], "qwen2", merges, types)
    texts, rows = recorded_cases("qwen2")
    assert encode(file, texts) == rows
    for model in [file, save(reference, tmp_path)]:
        assert_matches_hugging_face(model, reference)


@pytest.mark.reference
@pytest.mark.slow
def test_gpt_4o_against_tiktoken(tmp_path, monkeypatch):
    import tiktoken
    from tiktoken_ext import openai_public

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: read_ranks("o200k_base"))
    reference = tiktoken.Encoding(**openai_public.o200k_base())
    tokens, merges = tokens_and_merges("o200k_base")
    model = write_gguf(tmp_path / "o200k.gguf", "gpt2", tokens, "gpt-4o", merges)
    assert_same_ids(model, random_texts(2), reference.encode_ordinary)


@pytest.mark.reference
def test_rank_file_against_tiktoken(tmp_path):
    import tiktoken

    ranks = read_ranks("qwen")
    (tmp_path / "tiktoken.model").symlink_to(public("vocab/qwen.tiktoken"))
    added = {len(ranks) + 1: {"content": "[EOS]", "special": True}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    specials = {"[EOS]": len(ranks) + 1}
    reference = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    texts = [*random_texts(3, ["[EOS]"]), "ab" * 20_000]
    assert_same_ids(tmp_path, texts, lambda text: reference.encode(text, allowed_special="all"), PARSE_CONTROL)
    assert ask(tmp_path, [{}]) == [{"size": len(ranks) + 256, "bos": -1, "ends": [len(ranks) + 1]}]


@pytest.mark.reference
def test_scores_against_sentencepiece(tmp_path):
    import sentencepiece

    reference = sentencepiece.SentencePieceProcessor(model_file=str(public("vocab/mistral-v1.tokenizer.model")))
    ids = range(reference.vocab_size())
    writer = gguf.GGUFWriter(tmp_path / "mistral.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([reference.id_to_piece(i) for i in ids])
    writer.add_token_scores([reference.get_score(i) for i in ids])
    writer.add_token_types([3 if i < 3 else 6 if reference.is_byte(i) else 1 for i in ids])
    finish(writer)
    texts = random_texts(4, ["<s>", "<0x41>"])
    assert_same_ids(tmp_path / "mistral.gguf", texts, lambda text: reference.encode(text, add_bos=True), ADD_ENDS)


@pytest.mark.reference
def test_mistral_folder(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(public("vocab/mistral.tokenizer.json"))
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    rows = [reference.encode(text).ids for text in assert_matches_hugging_face(tmp_path, reference)]
    assert decode(tmp_path, rows, TEXT_START) == reference.decode_batch(rows)


@pytest.mark.reference
@pytest.mark.parametrize("repository", HUB_MODELS)
def test_published_folders(repository, tmp_path):
    reference = Tokenizer.from_file(str(hub_folder(repository, tmp_path) / "tokenizer.json"))
    texts = assert_matches_hugging_face(tmp_path, reference)
    # Random ids cut characters apart, and some lie beyond the vocabulary.
    rng = random.Random(5)
    rows = [reference.encode(text).ids for text in texts]
    rows += [[rng.choice([rng.randrange(300), rng.randrange(50_000)]) for _ in range(20)] for _ in range(300)]
    assert decode(tmp_path, rows) == reference.decode_batch(rows)
    assert decode(tmp_path, rows, SHOW_CONTROL) == reference.decode_batch(rows, skip_special_tokens=False)
    reference.encode_special_tokens = True
    assert_same_ids(tmp_path, texts, lambda text: reference.encode(text).ids)


BEHAVIOURS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
PIPELINES = {
    **{
        f"{behaviour}-{invert}": (None, pre.Sequence([pre.Split(Regex(r"\s|\p{N}{1,2}"), behaviour, invert), BYTES]))
        for behaviour in BEHAVIOURS
        for invert in [False, True]
    },
    **{
        f"metaspace-{scheme}-{split}": (None, pre.Metaspace(prepend_scheme=scheme, split=split))
        for scheme in ["always", "first", "never"]
        for split in [False, True]
    },
    **{form: (getattr(normalizers, form)(), pre.ByteLevel()) for form in ["NFC", "NFD", "NFKC", "NFKD"]},
    "literal": (None, pre.Split(".", "merged_with_next")),
    "empty-matches": (None, pre.Sequence([pre.Split(Regex(r"(?=(\d{3})+(?!\d))|\s+$"), "isolated"), BYTES])),
    "digits": (None, pre.Sequence([pre.Punctuation("contiguous"), pre.Digits(), BYTES])),
    "llama-2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "gemma": (normalizers.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous")),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines(name, tmp_path):
    reference = train(*PIPELINES[name], fuse_unk=len(name) % 2 == 0, ignore_merges=len(name) % 3 == 0)
    reference.add_tokens(
        [
            AddedToken("[left]", lstrip=True, normalized=False),
            AddedToken("[right]", rstrip=True),
            AddedToken("[right] on"),
            AddedToken("word", single_word=True),
            AddedToken("cafe\u0301"),
        ]
    )
    reference.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    assert_matches_hugging_face(save(reference, tmp_path), reference)


@pytest.mark.reference
def test_gemma_gguf(tmp_path):
    reference = train(*PIPELINES["gemma"], fuse_unk=True, byte_fallback=True)
    description = json.loads(reference.to_str())
    vocabulary = description["model"]["vocab"]
    types = [3] * 3 + [1] * (len(vocabulary) - 3) + [6] * 256
    vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
    model = write_gguf(tmp_path / "gemma.gguf", "gemma4", list(vocabulary), None, description["model"]["merges"], types)
    assert_matches_hugging_face(model, Tokenizer.from_str(json.dumps(description)))


@pytest.mark.reference
@pytest.mark.parametrize("name", ["llama-spm", "deepseek-llm"])
@pytest.mark.slow
def test_megabyte_words(name):
    """Anything quadratic would take hours."""
    model = public(f"vocab/ggml-vocab-{name}.gguf")
    texts = ["ab" * 500_000, " " * 1_000_000 + "1"]
    assert decode(model, encode(model, texts), TEXT_START) == texts


def test_special_tokens_from_config_files(tmp_path):
    save(train(None, BYTES), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('\ufeff{"add_bos_token": true, "bos_token": {"content": "<s>"}}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9, 99999]}')
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 11}}')
    description, empty = ask(tmp_path, [{}, {"encode": "", "flags": ADD_ENDS}])
    assert (description["bos"], description["ends"], empty["ids"]) == (1, [2, 7, 9, 11], [1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"normalizer": {"type": "Precompiled"}}, "Precompiled"),
        ({"normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}}, "Replace"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "UnicodeScripts"),
        ({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a"}}}, "does not compile"),
        ({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a[b]]"}}}, "nested"),
        ({"post_processor": {"type": "BertProcessing"}}, "BertProcessing"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"type": "BPE", "end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ({"model": {"type": "BPE", "vocab": {"a": -1}}}, "id"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [7]}}, "merge 0"),
        ({"added_tokens": [{"id": 1}]}, "no content"),
    ],
)
def test_refusals_name_the_file_and_the_cause(change, words, tmp_path):
    description = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}} | change
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    result = run_driver(tmp_path, [])
    assert result.returncode == 1
    assert words in result.stderr.split("tokenizer.json: ")[1]
