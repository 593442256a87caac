"""The checks that every family goes through."""

import json
import shutil

import gguf
import numpy as np
import safetensors.numpy
from gguf_output import finish
from pack_support import make_pack
from support import Reference, evaluate, offload_run, row_errors

TOLERANCE = 1e-3
EXACT = ("--kv-type", "f32")
FEW_SLOTS = ("--cache-slots", 4)
SEEDS = [102, 103]  # odd seeds switch a family to its other variant


def check(folder, reference, *flags):
    outcome = evaluate(folder, reference.model, reference.tokens, *EXACT, *flags)
    assert row_errors(outcome.logits, reference.logits).max() < TOLERANCE
    return outcome


def moved(reference, model):
    return Reference(model, reference.tokens, reference.logits)


def check_chunks(folder, reference):
    """Token by token and in ragged chunks with few slots; more slots and threads must not change a bit."""
    check(folder, reference, "-b", 1, *FEW_SLOTS)
    few = check(folder, reference, "-b", 37, *FEW_SLOTS, "-t", 1)
    assert np.array_equal(check(folder, reference, "-b", 37, "-t", 2).logits, few.logits)


def check_gguf(folder, reference):
    """A converted GGUF, and the pack made from it."""
    check_chunks(folder, reference)
    check(folder, moved(reference, make_pack(reference.model, folder / "gguf.pack")), *FEW_SLOTS)


def publish(folder, saved):
    import published_layout

    published_layout.respell(saved.model, folder / "published")
    return moved(saved, folder / "published")


def check_checkpoint(folder, saved):
    """A random checkpoint as transformers saved it, as it would be published, and packed."""
    check_chunks(folder, saved)
    published = publish(folder, saved)
    for chunk in 1, 37:
        check(folder, published, "-b", chunk, *FEW_SLOTS)
    check(folder, moved(saved, make_pack(published.model, folder / "published.pack")), *FEW_SLOTS)


def edit(folder, reference, tensors=None, arrays=None, **settings):
    """A copy of a checkpoint, whose config the keywords change.

    `arrays` maps all its tensors to new ones with numpy. `tensors` does so with PyTorch, for types that numpy lacks.
    """
    model = shutil.copytree(reference.model, folder / "edited", dirs_exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (model / "config.json").write_text(json.dumps(config))
    if arrays:
        changed = arrays(safetensors.numpy.load_file(reference.model / "model.safetensors"))
        safetensors.numpy.save_file(changed, model / "model.safetensors")
    if tensors:
        from safetensors.torch import load_file, save_file

        changed = tensors(load_file(reference.model / "model.safetensors"))
        save_file({name: tensor.contiguous() for name, tensor in changed.items()}, model / "model.safetensors")
    return moved(reference, model)


def assert_refused(reference, *words, flags=()):
    stderr = offload_run("-m", reference.model, "--tokens", "5,6", "-n", 0, "--no-profile", *flags, expect=1).stderr
    assert all(word in stderr for word in words), stderr


def transformers_reference(folder, tokens):
    """What transformers computes in float32 for a checkpoint that has been edited, or for other tokens."""
    import torch
    import transformers

    wrapped = "text_config" in json.loads((folder / "config.json").read_text())
    loader = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return Reference(folder, tokens, model(input_ids=torch.tensor([tokens])).logits[0].numpy())


def edit_gguf(folder, reference, tensors=dict, settings=None):
    """A copy of a GGUF. `tensors` maps its arrays to new ones, each perhaps with a type to be quantised to.
    An array of bytes is quantised already.
    `settings` replaces counts of its architecture, or with None removes them."""
    reader = gguf.GGUFReader(reference.model)
    architecture = reader.fields["general.architecture"].contents()
    changes = {f"{architecture}.{key}": value for key, value in (settings or {}).items()}
    writer = gguf.GGUFWriter(folder / "edited.gguf", architecture)
    for key, field in reader.fields.items():
        if key.startswith((architecture, "tokenizer")) and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, count in changes.items():
        if count is not None:
            writer.add_uint32(key, count)
    stored_kinds = {tensor.name: tensor.tensor_type for tensor in reader.tensors if tensor.data.dtype == np.uint8}
    for name, tensor in tensors({tensor.name: tensor.data for tensor in reader.tensors}).items():
        values, kind = (
            tensor if isinstance(tensor, tuple) else (tensor, stored_kinds.get(name, gguf.GGMLQuantizationType.F32))
        )
        if values.dtype == np.int32:
            writer.add_tensor(name, values)
        elif values.dtype == np.uint8:
            writer.add_tensor(name, values, raw_dtype=kind)
        else:
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    finish(writer)
    return moved(reference, folder / "edited.gguf")
