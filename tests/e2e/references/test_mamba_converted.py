"""The variants of Nemotron and Granite 4 H that have no recorded model, as llama.cpp's converter writes them."""

import json

import gguf
import numpy as np
import pytest
from converted_gguf import Converter
from family_support import check, edit, moved, publish
from source_packages import llama_cpp


@pytest.fixture(scope="module")
def converter():
    return Converter(llama_cpp())


def check_converted(folder, published, converter, architecture, **options):
    check(folder, published)
    model = converter.convert(published.model, folder / "model.gguf", **options)
    reader = gguf.GGUFReader(model)
    assert reader.fields["general.architecture"].contents() == architecture
    check(folder, moved(published, model))
    return {tensor.name.split(".", 2)[-1] for tensor in reader.tensors}


@pytest.mark.slow
def test_dense_granite(tmp_path, tiny_model, converter):
    published = publish(tmp_path, tiny_model("granitemoehybrid", 103))
    assert "ffn_up.weight" in check_converted(tmp_path, published, converter, "granitehybrid")


@pytest.mark.slow
def test_dense_nemotron(tmp_path, tiny_model, converter):
    published = publish(tmp_path, tiny_model("nemotron_h", 0, layers_block_type=["mamba", "mlp", "attention", "mlp"]))
    # transformers saves the experts' settings even for a model without any, and the converter goes by them.
    path = published.model / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if "expert" not in key}))
    check_converted(tmp_path, published, converter, "nemotron_h")


@pytest.mark.slow
def test_nemotron_without_latent_experts_and_with_a_prediction_layer(tmp_path, tiny_model, converter):
    def add_prediction_layer(tensors):
        """It is an attention layer and a layer of experts, for which the model's last two stand in."""
        added = {}
        for old, new in ("backbone.layers.3.", "mtp.layers.0."), ("backbone.layers.4.", "mtp.layers.1."):
            added |= {name.replace(old, new): tensor for name, tensor in tensors.items() if name.startswith(old)}
        norm = tensors["backbone.norm_f.weight"]
        added |= {f"mtp.layers.{name}.weight": norm for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
        return tensors | added | {"mtp.layers.0.eh_proj.weight": np.ones((len(norm), 2 * len(norm)), np.float32)}

    published = publish(tmp_path, tiny_model("nemotron_h", 102))
    both = edit(tmp_path, published, arrays=add_prediction_layer, num_nextn_predict_layers=1)
    names = check_converted(tmp_path, both, converter, "nemotron_h_moe", mtp="with")
    assert "nextn.eh_proj.weight" in names and "ffn_latent_up.weight" not in names
