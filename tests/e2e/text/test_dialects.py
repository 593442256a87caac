"""The chat templates that come with llama.cpp: a call as each writes it must be parsed back."""

import json

import pytest
from source_packages import llama_cpp
from text_support import reference_template
from turn_support import BOS, EOS, Reply, Turns, say

TEXT = {"type": "string", "description": "A text"}
PARAMETERS = {"type": "object", "properties": {"text": TEXT, "n": TEXT | {"type": "integer"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "Saves", "parameters": PARAMETERS}}]
CALL = ("save", {"text": 'oat "milk"', "n": 2})
QUESTION = [say("user", "Note it.")]
# No family that we run uses these templates, and their calls are not read.
UNREAD = ("CohereForAI-c4ai-command-r-plus", "LFM2.5")


def written_call(path):
    """What the template adds to the prompt for a reply that is one call, or None if it shows no call."""
    template = reference_template(path.read_text())
    variables = {"tools": TOOLS, "bos_token": BOS, "eos_token": EOS, "enable_thinking": False}
    for spell in dict, json.dumps:
        call = {"id": "call00000", "type": "function", "function": {"name": CALL[0], "arguments": spell(CALL[1])}}
        try:
            prompt = template.render(messages=QUESTION, add_generation_prompt=True, **variables)
            whole = template.render(messages=[*QUESTION, say("assistant", "", tool_calls=[call])], **variables)
        except Exception:
            continue
        prompt, whole = (text[text.rindex("Note it.") :] for text in (prompt, whole))
        if "milk" not in whole:
            continue
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The reply's start differs from the prompt's end in how it opens or closes the thinking.
        shared = next(i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b)
        start = whole.rfind("<", 0, shared + 1)
        reply = whole[shared if start < 0 or ">" in whole[start:shared] else start :]
        return "</think>" + reply if prompt.rstrip().endswith("<think>") and "</think>" not in reply else reply
    return None


@pytest.mark.slow
def test_calls_are_parsed_back(tmp_path, lenient):
    folder = llama_cpp() / "models/templates"
    sources = [path.read_text() for path in sorted(folder.glob("*.jinja"))]
    turns = Turns(tmp_path, sources, ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"])
    request = {"messages": QUESTION, "tools": TOOLS, "enable_thinking": False}
    read, unread = set(), set()
    for path in sorted(folder.glob("*.jinja")):
        if (text := written_call(path)) is not None:
            answer = turns.one(path.read_text(), request, reply=turns.encode(text + EOS))
            parsed = "error" not in answer and Reply.of(answer).calls == [CALL]
            (read if parsed else unread).add(path.stem)
    assert all(name.startswith(UNREAD) for name in unread) and len(read) >= 50


EFFORTS = """{%- if reasoning_effort is defined and reasoning_effort not in LEVELS -%}
{{ raise_exception('Unexpected reasoning effort') }}{%- endif -%}
{%- for message in messages %}{{ message.content }}{% endfor %} [{{ reasoning_effort }}]"""


@pytest.mark.parametrize(
    "levels, expected",
    [
        (["low", "medium", "xhigh"], ["low", "medium", "xhigh", "xhigh"]),
        (["low", "high"], ["low", "high", "high", "high"]),
        (["brief"], ["", "", "", ""]),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(levels, expected, turns):
    template = EFFORTS.replace("LEVELS", repr(levels))
    for effort, word in zip(["low", "medium", "high", "max"], expected, strict=True):
        assert turns.prompt(template, {"messages": QUESTION, "reasoning_effort": effort}).endswith(f"[{word}]")
