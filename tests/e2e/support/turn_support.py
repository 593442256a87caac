"""What the tests of turns share: a vocabulary with every family's special tokens, and the driver."""

import json
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from source_packages import llama_cpp
from support import BUILD, EMULATOR
from text_support import PUBLIC, public
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

KIMI_K3, MINIMAX_M3, INKLING = "Kimi-K3", "MiniMax-M3", "thinkingmachines-Inkling-2-Small"
NEMOTRON = "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
FROM_LLAMA_CPP = [KIMI_K3, MINIMAX_M3, INKLING, NEMOTRON, "ibm-granite-granite-4.0"]
TEMPLATES = [*sorted(path.stem for path in PUBLIC.glob("templates/*")), *FROM_LLAMA_CPP]
every_template = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.reference) for name in TEMPLATES]
)
BOS, EOS = "<s>", "</s>"
# As in the real vocabularies, some markers are control tokens, some are ordinary added tokens, and the rest are text.
CONTROL = re.compile(r"<\|[\w\"]+\|>|<｜[\w▁]+｜>|<\|\w+>|<\w+\|>|｜DSML｜|\]~!?b[\[\]]|\[e~\[|\]<\]minimax\[>\[")
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "<minimax:tool_call>"]
CLOSERS = ['"', "}", "]", ",", EOS]

PARAMETERS = {
    "type": "object",
    "properties": {
        "area": {"type": "object", "properties": {"km": {"type": "number"}, "tag": {"type": "string"}}},
        "city": {"type": "string"},
        "code": {"type": "string"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "exact": {"type": "boolean"},
        "limit": {"type": ["integer", "null"]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock", "description": "Time", "parameters": {"type": "object"}}},
]


def source(name):
    folder = llama_cpp() / "models/templates" if name in FROM_LLAMA_CPP else public("templates")
    return (folder / f"{name}.jinja").read_text()


def thinking_mode(name, variables):
    """The variable that MiniMax-M3's template has in place of enable_thinking."""
    if name != MINIMAX_M3 or "enable_thinking" not in variables:
        return {}
    return {"thinking_mode": "enabled" if variables["enable_thinking"] else "disabled"}


def without_nulls(calls):
    """The calls as MiniMax-M3's template writes them."""
    return [(name, {key: value for key, value in given.items() if value is not None}) for name, given in calls]


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def tool_calls(calls, spell=lambda arguments: arguments):
    return [
        {"id": f"id{i}", "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    end: str | None = "end"

    @classmethod
    def of(cls, answer):
        reply = cls(end=None)
        for kind, text, name in answer["events"]:
            assert reply.end is None
            if kind == "call":
                reply.calls.append((name, json.loads(text)))
            elif kind in ("end", "stop"):
                reply.end = text or kind
            else:
                setattr(reply, kind, getattr(reply, kind) + text)
        return reply


class Turns:
    """A folder with a small vocabulary, and a driver that has it open."""

    def __init__(self, folder: Path, sources: list[str], more_control=()):
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        self.tokenizer.train_from_iterator(
            sources, trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
        )
        self.control = [BOS, EOS, *sorted({*CONTROL.findall("".join(sources)), *more_control})]
        self.tokenizer.add_special_tokens(self.control)
        self.tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": EOS}))
        self.folder = folder

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def bytewise(self, text):
        """The same text with a token for each byte, but for control tokens."""
        ids = []
        for token in self.encode(text):
            spelling = self.tokenizer.id_to_token(token)
            ids += [token] if spelling in self.control else map(self.tokenizer.token_to_id, spelling)
        return ids

    def run(self, jobs, model=None):
        lines = "".join(json.dumps(job) + "\n" for job in jobs)
        command = [*EMULATOR, BUILD / "tests/drivers/turn-driver", model or self.folder]
        result = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", timeout=240)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return [json.loads(line) for line in result.stdout.split("\n")[:-1]]

    def one(self, template, request, **job):
        (answer,) = self.run([{"template": template, "request": request, **job}])
        return answer

    def prompt(self, template, request, **job):
        answer = self.one(template, request, **job)
        assert "error" not in answer, answer["error"]
        return self.decode(answer["prompt"])

    def parse(self, template, request, text):
        """What a reply says, which must not depend on how it is divided into tokens."""
        jobs = [
            {"template": template, "request": request, "reply": split(text)} for split in (self.encode, self.bytewise)
        ]
        whole, bytewise = map(Reply.of, self.run(jobs))
        assert whole == bytewise
        return whole

    def sample(self, template, request, count, limit=400, phrases=CLOSERS, model=None):
        """Replies from random logits. Most of them favour the phrases, and so come to an end sooner."""
        ids = [self.encode(phrase) for phrase in phrases]
        hows = [{"seed": seed, "max_tokens": limit, "phrases": ids if seed % 4 else []} for seed in range(count)]
        answers = self.run([{"template": template, "request": request, "sample": how} for how in hows], model)
        assert [answer["error"] for answer in answers if "error" in answer] == []
        return answers

    def follow(self, template, request, text, limit=2000):
        """What comes out of a model that wants to write `text`."""
        return self.one(template, request, sample={"seed": 1, "max_tokens": limit, "script": self.encode(text)})

    def allowed(self, request, texts):
        """Those of the texts that a model may write as its whole answer."""
        scripts = [self.encode(text + EOS) for text in texts]
        answers = self.run([{"request": request, "sample": {"max_tokens": len(ids), "script": ids}} for ids in scripts])
        assert [answer["error"] for answer in answers if "error" in answer] == []
        return [text for text, ids, answer in zip(texts, scripts, answers, strict=True) if answer["reply"] == ids]
