"""Writes a very small Qwen3-MoE with a byte vocabulary, as a GGUF or a folder, without importing torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf_output import finish
from safetensors.numpy import save_file

WIDTH = 32
TOP_K = 2
CONTROLS = ("<|im_end|>", "<|im_start|>")
TEMPLATE = """{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# GGUF's name, that of transformers, and whether it is a matrix.
LAYER_TENSORS = [
    ("attn_norm", "input_layernorm", False),
    ("ffn_norm", "post_attention_layernorm", False),
    ("attn_q_norm", "self_attn.q_norm", False),
    ("attn_k_norm", "self_attn.k_norm", False),
    ("attn_q", "self_attn.q_proj", True),
    ("attn_k", "self_attn.k_proj", True),
    ("attn_v", "self_attn.v_proj", True),
    ("attn_output", "self_attn.o_proj", True),
]


def save_hole(tensors: dict[str, Any], path: Path) -> None:
    """As save_file does for zeros, in no time and no space."""
    entries, end = {}, 0
    for name, data in tensors.items():
        entries[name] = dict(dtype="F32", shape=data.shape, data_offsets=[end, end := end + data.nbytes])
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


@dataclass
class PlainModel:
    layers: int = 2
    experts: int = 4
    expert_width: int = WIDTH
    seed: int | None = 0  # None makes every weight zero
    controls: Sequence[str] = CONTROLS

    @property
    def tokens(self) -> list[str]:
        letters = gguf.vocab.bytes_to_unicode()
        return [*(letters[byte] for byte in range(256)), "ab", "abab", *self.controls]

    def weights(self) -> list[tuple[str, str, Any]]:
        """Both names and the values. An expert's name has a place for its number."""
        rng = np.random.default_rng(self.seed)

        def values(*shape: int) -> Any:
            if self.seed is None:
                return np.broadcast_to(np.float32(0), shape)
            drawn = 1 + rng.normal(size=shape) / 4 if len(shape) == 1 else rng.normal(size=shape) / shape[-1] ** 0.5
            return drawn.astype(np.float32)

        found = [
            ("token_embd", "model.embed_tokens", values(len(self.tokens), WIDTH)),
            ("output_norm", "model.norm", values(WIDTH)),
            ("output", "lm_head", values(len(self.tokens), WIDTH)),
        ]
        for layer in range(self.layers):
            parts = [(ours, theirs, values(*[WIDTH] * (1 + matrix))) for ours, theirs, matrix in LAYER_TENSORS]
            parts.append(("ffn_gate_inp", "mlp.gate", values(self.experts, WIDTH)))
            for part in ("gate", "up", "down"):
                shape = (WIDTH, self.expert_width) if part == "down" else (self.expert_width, WIDTH)
                parts.append((f"ffn_{part}_exps", f"mlp.experts.{{}}.{part}_proj", values(self.experts, *shape)))
            found += [(f"blk.{layer}.{ours}", f"model.layers.{layer}.{theirs}", data) for ours, theirs, data in parts]
        return found

    def write_gguf(self, path: Path, **splitting: int) -> Path:
        writer = gguf.GGUFWriter(path, "qwen3moe", **splitting)
        writer.add_block_count(self.layers)
        writer.add_context_length(1 << 15)
        writer.add_embedding_length(WIDTH)
        writer.add_feed_forward_length(WIDTH)
        writer.add_head_count(1)
        writer.add_head_count_kv(1)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(TOP_K)
        writer.add_expert_feed_forward_length(self.expert_width)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_freq_base(1e4)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(self.tokens)
        writer.add_token_types([3 if token in self.controls else 1 for token in self.tokens])
        writer.add_token_merges(["a b", "ab ab"])
        writer.add_eos_token_id(self.tokens.index(self.controls[0]))
        writer.add_chat_template(TEMPLATE)
        for name, _, data in self.weights():
            writer.add_tensor(f"{name}.weight", np.ascontiguousarray(data))
        finish(writer)
        return path

    def tokenizer(self) -> dict[str, Any]:
        ids = {token: number for number, token in enumerate(self.tokens)}
        byte_level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=True)
        return dict(
            added_tokens=[dict(id=ids[token], content=token, special=True) for token in self.controls],
            normalizer=dict(type="NFC"),
            pre_tokenizer=byte_level,
            decoder=byte_level,
            model=dict(type="BPE", vocab=ids, merges=[["a", "b"], ["ab", "ab"]]),
        )

    def write_folder(self, folder: Path) -> Path:
        config = dict(
            model_type="qwen3_moe",
            vocab_size=len(self.tokens),
            hidden_size=WIDTH,
            intermediate_size=WIDTH,
            moe_intermediate_size=self.expert_width,
            num_hidden_layers=self.layers,
            num_attention_heads=1,
            num_key_value_heads=1,
            head_dim=WIDTH,
            num_experts=self.experts,
            num_experts_per_tok=TOP_K,
            norm_topk_prob=True,
            max_position_embeddings=1 << 15,
            rms_norm_eps=1e-6,
            rope_theta=1e4,
        )
        special = dict(eos_token=self.controls[0], chat_template=TEMPLATE)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in dict(config=config, tokenizer=self.tokenizer(), tokenizer_config=special).items():
            (folder / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
        tensors = {}
        for _, name, data in self.weights():
            for number, matrix in enumerate(data if data.ndim == 3 else [data]):
                tensors[f"{name.format(number)}.weight"] = matrix
        (save_hole if self.seed is None else save_file)(tensors, folder / "model.safetensors")
        return folder
