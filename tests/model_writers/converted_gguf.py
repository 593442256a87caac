"""Runs llama.cpp's own converter on a checkpoint that has no tokenizer, within this process."""

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal
from unittest import mock

# What becomes of a layer for multi-token prediction.
MtpExport = Literal["without", "with", "only"]


def write_no_vocabulary(model: Any) -> None:
    """llama.cpp loads a model without a tokenizer too, if it is told how many tokens there are."""
    model.gguf_writer.add_tokenizer_model("none")
    key = f"{model.gguf_writer.arch}.vocab_size"
    if key not in model.gguf_writer.kv_data[0]:
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


class Converter:
    """The converter in a copy of llama.cpp's source.

    It needs the `gguf` package that lies beside it, which is newer than the installed one that other tests use. So
    its modules are in sys.modules only while it runs.
    """

    def __init__(self, llama_cpp: Path) -> None:
        self.paths = [str(llama_cpp), str(llama_cpp / "gguf-py")]
        self.modules: dict[str, Any] = {}

    @staticmethod
    def take_modules() -> dict[str, Any]:
        names = [name for name in sys.modules if name.partition(".")[0] in ("gguf", "conversion")]
        return {name: sys.modules.pop(name) for name in names}

    @contextlib.contextmanager
    def own_modules(self) -> Iterator[None]:
        installed = self.take_modules()
        sys.modules.update(self.modules)
        try:
            with mock.patch.object(sys, "path", self.paths + sys.path):
                yield
        finally:
            self.modules = self.take_modules()
            sys.modules.update(installed)

    def convert(
        self, checkpoint: Path, out: Path, kind: str = "ALL_F32", fused: bool = False, mtp: MtpExport = "without"
    ) -> Path:
        """`kind` names a gguf.LlamaFileType. `fused` is --fuse-qkv, and --fuse-gate-up-exps if the family has it."""
        with self.own_modules():
            conversion = importlib.import_module("conversion")
            gguf = importlib.import_module("gguf")
            config = conversion.ModelBase.load_hparams(checkpoint, False)
            if config["model_type"] in ("qwen4_exp", "granitemoehybrid", "nemotron_h"):
                # The converter expects the published layer_types, which this version of transformers renames.
                config = json.loads((checkpoint / "config.json").read_text())
            family = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
            fuses_experts = fused and gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[family.model_arch]

            # The converter keeps settings in its classes, so each conversion gets a class of its own.
            members = {
                "model_arch": family.model_arch,
                "set_vocab": write_no_vocabulary,
                "no_mtp": mtp == "without",
                "mtp_only": mtp == "only",
            }
            own_class = type(family.__name__, (family,), members)
            file_type = gguf.LlamaFileType[kind]
            options = {"eager": True, "hparams": config, "fuse_qkv": fused, "fuse_gate_up_exps": fuses_experts}
            own_class(checkpoint, file_type, out, **options).write()
        return out
