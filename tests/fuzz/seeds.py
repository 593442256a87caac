"""The inputs that each fuzz target starts from, and the words that its mutations may insert."""

import ast
import base64
import json
import re
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zstandard

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/model_writers"))
from plain_model import CONTROLS, TEMPLATE, PlainModel  # noqa: E402

C_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*)"')
DIALECTS = (ROOT / "runtime/text/dialect/table.c").read_text()
# The model whose vocabulary and sessions the targets use. It has every dialect's control tokens.
STANDING = PlainModel(controls=[*CONTROLS, *sorted(set(re.findall(r"<\|\w+\|?>|<｜[\w▁]+｜>|｜DSML｜", DIALECTS)))])
BLOCK = 4096
TEXT = "Hello,  wörld!\n\tabab isn't 12345 你好 e\u0301 🦙<|im_end|>"
PATTERN = r"^(?!x)(?:[a-c\d]{1,3}|\u00e9+)[^\s\]]*?\.$"
GRAMMAR = 'root ::= item{1,3} | . <[5]> # a comment\nitem ::= "(" (item | [^a-z\\x29]+)* "\\u0029"?\n'
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 4},
        "days": {"type": "integer", "minimum": -3, "maximum": 14},
        "unit": {"enum": ["C", 1.5, None]},
        "at": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
        "pair": {"prefixItems": [{"const": {"a": 1}}, {"type": ["number", "boolean"]}]},
        "code": {"type": "string", "pattern": PATTERN},
        "when": {"type": "string", "format": "date-time"},
        "step": {"type": "integer", "multipleOf": 7, "maximum": 2**70},
        "set": {"uniqueItems": True, "contains": {"not": {"$ref": "#inner"}}, "items": {"$anchor": "inner"}},
        "map": {"patternProperties": {"^x": {"if": {"minimum": 0.5}, "then": False}}, "unevaluatedProperties": False},
        "more": {"allOf": [{"type": "object"}, {"additionalProperties": {"oneOf": [{"type": "null"}, True]}}]},
    },
    "required": ["city", "days"],
    "$defs": {"place": {"anyOf": [{"type": "string", "pattern": "a+"}, {"$ref": "#"}]}},
}
FUNCTION = {"name": "weather", "description": "Forecasts", "parameters": SCHEMA}
CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "wet"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "stop": ["END"],
}
QUESTION = {"messages": [{"role": "user", "content": "Rain?"}]}


def parts(*values: Any) -> bytes:
    texts = (value if isinstance(value, bytes | str) else json.dumps(value) for value in values)
    return b"\0".join(text if isinstance(text, bytes) else text.encode() for text in texts)


def dialect_templates() -> list[str]:
    clues = ["".join(ast.literal_eval(f"[{found}]")) for found in re.findall(r'\.clues = \{(.*?")\}', DIALECTS)]
    return [f"{{# <think> {clue} #}}{TEMPLATE}" for clue in ["", *clues]]


def gguf_header(data: bytes) -> bytes:
    """Up to the last tensor's entry at least, and of even length."""
    return data[: (data.rindex(b".weight", 0, 1 << 16) + 96) // 2 * 2]


def folder_input(folder: Path) -> bytes:
    with (folder / "model.safetensors").open("rb") as weights:
        header = weights.read(struct.unpack("<Q", weights.read(8))[0])
    return parts((folder / "config.json").read_bytes(), header)


class Seeds:
    """Each method named after a target yields its seeds. `thorough` adds every family, which needs torch."""

    def __init__(self, build: Path, scratch: Path, thorough: bool) -> None:
        self.build, self.scratch, self.thorough = build, scratch, thorough
        self.standing = STANDING.write_gguf(scratch / "standing.gguf")
        self.zero_gguf = PlainModel(seed=None).write_gguf(scratch / "zero.gguf")
        self.zero_folder = PlainModel(layers=1, seed=None).write_folder(scratch / "zero")

    def of(self, target: str) -> Iterator[bytes]:
        method: Callable[[], Iterator[bytes]] = getattr(self, target)
        return method()

    def run(self, program: str, *arguments: Any, stdin: bytes = b"") -> bytes:
        command = [str(word) for word in (self.build / program, *arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout

    def gguf(self) -> Iterator[bytes]:
        yield gguf_header(self.zero_gguf.read_bytes())
        for packed in sorted(ROOT.parent.glob("shared/fixtures/*/model.gguf.zst")) if self.thorough else []:
            with zstandard.open(packed) as model:
                yield gguf_header(model.read(1 << 16))

    def safetensors(self) -> Iterator[bytes]:
        yield folder_input(self.zero_folder)
        yield parts(folder_input(self.zero_folder), {"weight_map": {"lm_head.weight": "shard"}})
        if self.thorough:
            import random

            import tiny_model

            for family in tiny_model.FAMILIES:
                settings = tiny_model.settings(family, random.Random(family), odd=True)
                tiny_model.create(family, settings).save_pretrained(self.scratch / family)
                yield folder_input(self.scratch / family)

    def pack(self) -> Iterator[bytes]:
        for source in (self.zero_gguf, self.zero_folder):
            for flags in ([], ["--zstd", "--type", "Q8_0"]):
                self.run("offload-pack", source, "-o", self.scratch / "zero.pack", *flags)
                data = (self.scratch / "zero.pack").read_bytes()
                blocks = [data[at : at + BLOCK].rstrip(b"\0") for at in range(0, len(data), BLOCK)]
                yield b"".join(struct.pack("<H", len(block)) + block for block in blocks)

    def state(self) -> Iterator[bytes]:
        for tokens in ([5], [5, 6, 7]):
            state = self.run("tests/drivers/state-driver", self.standing, 0, *tokens)
            yield from (state + b"\0", state + b"\1", b"OFLCHECK" + state[8:40] + b"\2")

    def trace(self) -> Iterator[bytes]:
        path = self.scratch / "run.trace"
        self.run("offload-run", "-m", self.standing, "--tokens", "1,2", "-n", 4, "--no-profile", "--trace-out", path)
        yield from (path.read_bytes(), zstandard.compress(path.read_bytes() + b"\r\n"))

    def tokenizer(self) -> Iterator[bytes]:
        described = PlainModel().tokenizer()
        special = {"eos_token": CONTROLS[0], "add_eos_token": True}
        split = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\p{N}{1,3}|\s+(?!\S)"}, "behavior": "Isolated"}
        steps = [split, {"type": "Digits", "individual_digits": True}, described["pre_tokenizer"]]
        marks = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", *CONTROLS, "▁a"]
        fallback = {"type": "BPE", "byte_fallback": True, "merges": ["▁ a"]}
        ends = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": CONTROLS[0]}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {CONTROLS[0]: {"ids": [258]}},
        }
        yield parts(TEXT, special, described)
        yield parts(TEXT, {}, described | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
        yield parts(TEXT, special, described | {
            "normalizer": {"type": "Sequence", "normalizers": marks},
            "pre_tokenizer": None,
            "post_processor": ends,
            "decoder": {"type": "ByteFallback"},
            "model": fallback | {"vocab": {piece: number for number, piece in enumerate(pieces)}},
        })  # fmt: skip
        ranks = [bytes([byte]) for byte in range(256)] + [b"ab"]
        kimi = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": {"257": {"content": CONTROLS[0]}}}
        yield parts(TEXT, kimi, b"".join(b"%s %d\n" % (base64.b64encode(token), i) for i, token in enumerate(ranks)))
        yield parts(TEXT, gguf_header(self.zero_gguf.read_bytes()))

    def jinja(self) -> Iterator[bytes]:
        """The constructs that the tests of the template language go through."""
        tree = ast.parse((ROOT / "tests/e2e/text/test_template_language.py").read_text())
        assignments = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
        variables = eval(ast.unparse(assignments["VARIABLES"]))
        yield parts(TEMPLATE, CHAT)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " ; " in node.value:
                yield from (parts(f"{{{{ {text} }}}}", variables) for text in re.split(" ; |\n", node.value))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "{%" in node.value:
                yield from (parts(text, variables) for text in node.value.split("\n"))

    def reply(self) -> Iterator[bytes]:
        """Calls in each dialect, as its own grammar has them sampled."""
        request = QUESTION | {"tools": CHAT["tools"], "stop": ["END"]}
        spellings = [*(bytes([byte]) for byte in range(256)), *(text.encode() for text in STANDING.tokens[256:])]
        sample = {"seed": 1, "max_tokens": 200}
        jobs = [
            {
                "request": request | {"tool_choice": "required", "enable_thinking": False},
                "template": t,
                "sample": sample,
            }
            for t in dialect_templates()
        ]
        answers = self.run("tests/drivers/turn-driver", self.standing, stdin="\n".join(map(json.dumps, jobs)).encode())
        for job, answer in zip(jobs, answers.splitlines(), strict=True):
            reply = b"".join(spellings[token] for token in json.loads(answer)["reply"])
            yield from (parts(job["template"], request, start + reply) for start in (b"", b"<think>Hm</think>So "))

    def schema(self) -> Iterator[bytes]:
        for schema in [SCHEMA, *SCHEMA["properties"].values()]:  # type: ignore[attr-defined]
            wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
            yield parts("", QUESTION | {"response_format": wanted})
        for template in dialect_templates():
            yield parts(template, CHAT | {"tool_choice": "required", "thinking_budget": 2})
        yield parts("", QUESTION | {"grammar": GRAMMAR})
        yield parts("", QUESTION | {"regex": PATTERN})

    def api(self) -> Iterator[bytes]:
        sampling = {"temperature": 0.5, "top_p": 0.9, "seed": 1, "stream": True}
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        yield parts("0", CHAT | sampling | {"logit_bias": {"5": -2}, "logprobs": True, "top_logprobs": 2})
        yield parts("0", QUESTION | {"response_format": wanted, "max_tokens": 9, "reasoning_effort": "low"})
        file = {"type": "file", "file": {"filename": "a", "file_data": "data:text/plain;base64,SGk="}}
        yield parts("0", {"messages": [{"role": "user", "name": "A", "content": [file]}], "functions": [FUNCTION]})
        yield parts("0", QUESTION | {"guided_choice": ["a", "b"], "logit_bias": [["a", False], [5, 1]]})
        yield from (parts("1", sampling | {"prompt": prompt, "logprobs": 1}) for prompt in ("Hi", [1, 2]))
        yield parts("1", {"prompt": ["Hi é", [1, "a"]], "n": 2, "echo": True, "logprobs": 1, "max_tokens": 0})
        yield parts("4", sampling | {"prompt": [1, "a"], "n_cmpl": 2, "n_probs": 1, "return_progress": True})
        yield parts("4", {"content": "Hi é", "with_pieces": True, "add_special": True, "tokens": [1, 200]})
        use = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
        yield parts("2", sampling | {
            "system": [{"type": "text", "text": "Be brief."}],
            "max_tokens": 9,
            "thinking": {"type": "enabled", "budget_tokens": 4},
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
            "tool_choice": {"type": "tool", "name": "weather"},
            "messages": [
                {"role": "user", "content": "Rain?"},
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, use]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "wet"}]},
            ],
        })  # fmt: skip
        yield parts("3", sampling | {
            "instructions": "Be brief.",
            "reasoning": {"effort": "low", "summary": "auto"},
            "text": {"format": {"type": "json_object"}},
            "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "patch"}],
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "wet"},
            ],
        })  # fmt: skip


# The sources whose short strings make up each target's dictionary.
TARGETS = {
    "gguf": ["runtime/models/**/*.c", "runtime/layers/**/*.c", "runtime/moe/*.c"],
    "safetensors": ["runtime/models/**/*.c", "runtime/layers/**/*.c", "formats/*.c", "formats/safetensors/*.c"],
    "pack": ["formats/source.c", "kernels/types/types.c"],
    "state": ["runtime/session_state.c"],
    "trace": ["formats/trace.c"],
    "tokenizer": ["runtime/text/tokenizer/*.c"],
    "jinja": ["runtime/text/jinja/*.c"],
    "reply": ["runtime/text/reply/*.c", "runtime/text/dialect/*.c"],
    "schema": ["runtime/text/grammar/*.c", "runtime/text/schema/*.c", "runtime/text/chat/*.c"],
    "api": ["runtime/programs/serve/api/*.c"],
}


def dictionary(target: str) -> str:
    texts = (path.read_text() for pattern in TARGETS[target] for path in ROOT.glob(pattern))
    words = {
        word.replace("\\n", "\n").replace('\\"', '"').encode() for text in texts for word in C_STRING.findall(text)
    }
    kept = sorted(word for word in words if 0 < len(word) < 48 and word.count(b" ") < 2 and not word.endswith(b".h"))
    return "".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in kept)
