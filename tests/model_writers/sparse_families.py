"""What tiny_model.py and published_layout.py need to know of GLM-5.3-Flash and MiniMax-M3."""

import random
from typing import Any

Config = dict[str, Any]

# transformers saves these families' tensors under their published names only from the whole model, which needs a
# vision tower.
VISION_TOWERS: dict[str, Config] = {
    "glm5_next": dict(
        depth=1,
        hidden_size=16,
        intermediate_size=16,
        num_heads=2,
        patch_size=2,
        out_hidden_size=16,
        projection_intermediate_size=16,
    ),
    "minimax_m3_vl": dict(
        num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, patch_size=2
    ),
}
WRAPPER_SETTINGS: dict[str, Config] = {"minimax_m3_vl": dict(projector_hidden_size=16)}


def glm5_next(common: Config, rng: random.Random, odd: bool) -> Config:
    """With `odd`, the second layer with latent attention shares the first one's choice."""
    layers, pool = common["num_hidden_layers"], rng.choice([4, 8])
    latent, dense = (1, 2, 4) if odd else (1, 3), common["first_k_dense_replace"]
    linear = dict(head_dim=32, num_heads=common["num_attention_heads"], short_conv_kernel_size=4)
    return {key: value for key, value in common.items() if key != "rope_parameters"} | dict(
        layer_types=["deepseek_sparse_attention" if i in latent else "linear_attention" for i in range(layers)],
        mlp_layer_types=["dense" if i < dense else "sparse" for i in range(layers)],
        indexer_types=["shared" if odd and i == 2 else "full" for i in range(layers)],
        linear_attn_config=linear | dict(gate_lower_bound=rng.choice([-5.0, -2.0])),
        qk_rope_head_dim=0,
        mla_use_nope=True,
        index_kpool=pool,
        index_topk=pool * rng.randint(2, 4),
        swiglu_limit=1.5,
        scoring_func="sigmoid",
    )


def minimax_m3(common: Config, rng: random.Random) -> Config:
    layers = common["num_hidden_layers"]
    return common | dict(
        num_key_value_heads=2,
        index_n_heads=2,
        index_head_dim=64,
        index_block_size=rng.choice([4, 8]),
        index_topk_blocks=rng.randint(2, 4),
        layer_types=["full_attention"] + ["minimax_m3_sparse"] * (layers - 1),
        mlp_layer_types=["dense"] + ["sparse"] * (layers - 1),
        dense_intermediate_size=224,
        shared_intermediate_size=common["intermediate_size"],
        n_shared_experts=1,
        rotary_dim=common["head_dim"] // 2,
        scoring_func="sigmoid",
    )


def respell_minimax_m3(text: Config) -> None:
    """Changes a saved text_config into the published form."""
    sparse = [int(kind == "minimax_m3_sparse") for kind in text.pop("layer_types")]
    text["sparse_attention_config"] = dict(
        use_sparse_attention=True,
        sparse_num_index_heads=text.pop("index_n_heads"),
        sparse_index_dim=text.pop("index_head_dim"),
        sparse_block_size=text.pop("index_block_size"),
        sparse_topk_blocks=text.pop("index_topk_blocks"),
        sparse_local_block=text.pop("index_local_blocks"),
        sparse_init_block=0,
        sparse_score_type="max",
        sparse_attention_freq=sparse,
        sparse_disable_index_value=sparse,
    )
    text["moe_layer_freq"] = [int(kind == "sparse") for kind in text.pop("mlp_layer_types")]
    text["hidden_act"] = "swigluoai"
    rope = text.pop("rope_parameters")
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
