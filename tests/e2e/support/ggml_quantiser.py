"""Quantises a GGUF's matrices with the code in llama.cpp's source, without compiling llama.cpp.

The arithmetic is that of ggml-quants.c, which compiles alone in a few seconds. The names of the tensors that stay in
floats are read from llama-quant.cpp. Its rules for mixing types are not run: here the types take turns.
"""

import ctypes
import itertools
import re
import subprocess

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# By the length of their blocks, the types that need neither an importance matrix nor a codebook that is built first.
# ggml spells their functions so.
TYPES = {
    256: ["q4_K", "q6_K", "q5_K", "iq4_xs", "q3_K", "q2_K"],
    32: ["q4_0", "q5_0", "q8_0", "iq4_nl", "q5_1", "q4_1", "mxfp4"],
}
# ggml-quants.c refers to these, but the functions that are used here call them only to abort.
ABSENT = ["ggml_abort", "ggml_row_size", "ggml_type_name", "ggml_type_size"]


class Quantiser:
    def __init__(self, llama_cpp, folder):
        self.source = llama_cpp / "src"
        ggml, stubs, library = llama_cpp / "ggml", folder / "absent.c", folder / "ggml-quants.so"
        stubs.write_text("".join(f"void {name}(void) {{ __builtin_abort(); }}\n" for name in ABSENT))
        flags = ["-O1", "-shared", "-fPIC", f"-I{ggml / 'include'}", f"-I{ggml / 'src'}"]
        subprocess.run(["cc", *flags, ggml / "src/ggml-quants.c", stubs, "-lm", "-o", library], check=True)
        self.library = ctypes.CDLL(str(library))

    def kept_in_floats(self, architecture):
        """Returns the parts of names that llama-quantize passes over, in every model or in this architecture."""
        names = (self.source / "llama-arch.cpp").read_text()
        constant = re.search(rf'(LLM_ARCH_\w+),\s*"{re.escape(architecture)}"', names)[1]
        text = (self.source / "llama-quant.cpp").read_text()
        rules = re.search(r"^static bool tensor_allows_quantization.*?^}", text, re.S | re.M)[0]
        for block in re.findall(r"^    if \(arch ==.*?^    }", rules, re.S | re.M):
            if not re.search(rf"\b{constant}\b", block):
                rules = rules.replace(block, "")
        parts = re.findall(r'name\.find\("([^"]+)"\)\s*== std::string::npos', rules)
        assert "_norm.weight" in parts, "llama-quant.cpp states its rules in another way now"
        return parts

    def call(self, function, source, target, count):
        pointers = (array.ctypes.data_as(ctypes.c_void_p) for array in (source, target))
        getattr(self.library, function)(*pointers, ctypes.c_int64(count))

    def quantise(self, values, spelling):
        """Returns the blocks with their type, and the values that ggml takes them for."""
        kind = Type[spelling.upper()]
        blocks = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        rounded = np.zeros(values.shape, np.float32)
        self.call(f"quantize_row_{spelling}_ref", np.ascontiguousarray(values), blocks, values.size)
        self.call(f"dequantize_row_{spelling}", blocks, rounded, values.size)
        return (blocks, kind), rounded

    def quantise_model(self, model):
        """Returns two sets of changes to an F32 GGUF's tensors: the quantised ones, and their values as floats."""
        reader = gguf.GGUFReader(model)
        kept = self.kept_in_floats(reader.fields["general.architecture"].contents())
        turns = {length: itertools.cycle(spellings) for length, spellings in TYPES.items()}
        quantised, rounded = {}, {}
        for tensor in reader.tensors:
            name, values = tensor.name, tensor.data
            is_matrix = name.endswith("weight") and values.dtype == np.float32 and values.size > values.shape[-1]
            fitting = [turn for length, turn in turns.items() if values.shape[-1] % length == 0]
            if is_matrix and fitting and not any(part in name for part in kept):
                quantised[name], rounded[name] = self.quantise(values, next(fitting[0]))
        return quantised, rounded
