"""A GGUF that recites scripts, so that a test knows what the server must make of a reply.

Each token alone decides the next. After a token that belongs to no script, the first script begins, unless a
small logit bias favours another's first token. The tokenizer never produces a script's tokens, so a reply that
comes back as text does not tokenize as it was generated.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf_output import finish

Scripts = dict[str, list[Any]]  # a piece is a str, or bytes where it ends inside a character

CONTROL = ["<|im_end|>", "<|im_start|>"]
END = 256
CALL = '<tool_call>\n{"name": "%s", "argum'
SCRIPTS: Scripts = {
    "text": ["Hel", "lo the", "re, wor", "ld."],
    "think": ["<thi", "nk>\nLet me", " see.\n</th", "ink>\n\nIt is", " four."],
    "long thought": ["<think>\nOne", " two", " three", " four", " five", "\n</think>\n\nDone."],
    "call": [
        "<think>\nI need",
        " the weather.\n</think>\n\n",
        CALL % "weather",
        'ents": {"city": "Paris"}}\n</tool_call>',
    ],
    "two calls": [
        "Checking.\n" + CALL % "weather",
        'ents": {"city": "Oslo"}}\n</tool_call>\n<tool_',
        'call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>',
    ],
    "xml call": [
        "I need it.\n</think>\n\n<tool_call>\n<func",
        "tion=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>",
    ],
    "namespaced call": [CALL % "mcp__maps__locate", 'ents": {"city": "Bern"}}\n</tool_call>'],
    "custom call": [CALL % "patch", 'ents": {"input": "*** Begin"}}\n</tool_call>'],
    "malformed call": ["<tool_call>\n{not", " json}\n</tool_call>"],
    "record": ['{"sure": true,', ' "pick": "THE', ' END"}'],
    "twice": ["[1,", " 1]"],
    "split character": [b"caf\xc3", b"\xa9 \xf0\x9f", b"\x99\x82!"],
    "markup": ['<img src=x onerror="document.title=1">', "<b>bold</b>"],
    "endless": [" and on"],
}
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one with <tool_call>
{"name": <name>, "arguments": <object>}
</tool_call><|im_end|>
{% endif %}
{%- if dated %}{{ strftime_now("%s") }}
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""

WIDTH, HEAD, LAYERS, EXPERTS = 320, 32, 2, 8
SURE, SECOND = 40.0, 36.0  # logits, so far apart that the default min-p never samples another script


def spell(piece: str | bytes) -> str:
    """As byte-level BPE does, with the code points from 256 up for the bytes that do not print."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    raw = piece if isinstance(piece, bytes) else piece.encode()
    return "".join(chr(byte if byte in printable else 256 + others.index(byte)) for byte in raw)


def choose(name: str) -> dict[str, Any]:
    """The members of a request that make the model recite this script."""
    before = list(SCRIPTS)[: list(SCRIPTS).index(name)]
    return {"temperature": 0, "logit_bias": {str(END + len(CONTROL) + sum(len(SCRIPTS[n]) for n in before)): 5}}


def next_token_logits(scripts: Scripts) -> Any:
    logits: Any = np.zeros((WIDTH, WIDTH), np.float32)  # [next, previous]
    first = plain = END + len(CONTROL)
    for name, pieces in scripts.items():
        logits[first, :plain] = SURE if first == plain else SECOND
        last = first + len(pieces) - 1
        for token in range(first, last):
            logits[token + 1, token] = SURE
        logits[first if name == "endless" else END, last] = SURE
        first = last + 1
    return logits


def tensors(scripts: Scripts) -> Iterator[tuple[str, Any]]:
    rng = np.random.default_rng(0)
    yield "token_embd", np.eye(WIDTH)
    yield "output_norm", np.full(WIDTH, WIDTH**-0.5)
    yield "output", next_token_logits(scripts)
    shapes: dict[str, Any] = dict.fromkeys(["attn_q", "attn_k", "attn_v"], (HEAD, WIDTH))
    shapes["ffn_gate_inp"] = (EXPERTS, WIDTH)
    shapes |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (EXPERTS, HEAD, WIDTH))
    shapes |= {"attn_norm": WIDTH, "ffn_norm": WIDTH, "attn_q_norm": HEAD, "attn_k_norm": HEAD}
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            yield f"blk.{layer}.{name}", rng.normal(size=shape) / 16
        yield f"blk.{layer}.attn_output", np.zeros((WIDTH, HEAD))
        yield f"blk.{layer}.ffn_down_exps", np.zeros((EXPERTS, WIDTH, HEAD))


def write_attentive(path: Path, yarn: bool) -> Path:
    """No scripts but a reply that depends on the context. Its bytes are the same with any version of numpy."""
    rng = random.Random(0)
    weights = []
    for name, values in tensors(SCRIPTS):
        drawn = np.array([rng.random() - 0.5 for _ in range(values.size)]).reshape(values.shape)
        weights.append((name, np.ones_like(drawn) if "norm" in name else drawn))
    return write(path, weights=weights, yarn=yarn)


def write(
    path: Path, scripts: Scripts = SCRIPTS, weights: list[tuple[str, Any]] | None = None, yarn: bool = False
) -> Path:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    if yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4)
        writer.add_rope_scaling_orig_ctx_len(32768)
    writer.add_block_count(LAYERS)
    writer.add_context_length(1 << 20)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HEAD)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_rope_freq_base(1e4)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(HEAD)

    tokens = [spell(bytes([byte])) for byte in range(256)] + CONTROL
    tokens += [spell(piece) for pieces in scripts.values() for piece in pieces]
    tokens += [spell(b"\x01\x02")]
    tokens += [f"unused{token}" for token in range(len(tokens), WIDTH)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in CONTROL else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([spell(b"\x01") + " " + spell(b"\x02")])  # the writer takes no empty list
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
    for name, values in weights or tensors(scripts):
        writer.add_tensor(name + ".weight", values.astype(np.float32))
    finish(writer)
    return path
