"""The drafts that a sampler makes of the text that its grammar forces."""

import json

import pytest
from test_constraints import RECORD, TREE
from text_support import encode, public
from turn_support import CLOSERS, EOS, TOOLS, formatted, say

TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


def drafted(turns, request, script, template=None, most=64, model=None):
    """The draft before each token of a reply that follows the script."""
    how = {"max_tokens": len(script), "script": script, "draft": most}
    (answer,) = turns.run([{"template": template, "request": request, "sample": how}], model)
    assert answer["reply"] == script
    return answer["forced"]


def first_draft(turns, grammar, **more):
    request = {"grammar": f"root ::= {grammar}"}
    return turns.one(None, request, sample={"max_tokens": 1, "draft": 300, **more})["forced"][0]


def test_a_draft_is_the_forced_text_as_the_tokenizer_divides_it(turns):
    text = "message<think> content"
    script = turns.encode(text)
    request = {"grammar": f"root ::= {json.dumps(text)}"}
    assert drafted(turns, request, script) == [script[i:] for i in range(len(script))]
    assert drafted(turns, request, script, most=2) == [script[i : i + 2] for i in range(len(script))]


def test_a_draft_stops_at_a_choice(turns):
    assert first_draft(turns, '"yes" | "no"') == []
    assert first_draft(turns, '"message"?') == []
    assert first_draft(turns, '"message" (" a" | ".")') == turns.encode("message")
    # The word goes on, so its last token so far is unlikely to be the model's.
    assert first_draft(turns, '"message ro" ("le" | "w")') == turns.encode("message ro")[:-1]


def test_control_tokens_are_drafted_whole_or_not_at_all(turns):
    start, end = "<|im_start|>", "<|im_end|>"
    assert first_draft(turns, f'"a" {start} "b"') == turns.encode(f"a{start}b")
    assert first_draft(turns, f'"a" ({start} | {end})') == turns.encode("a")
    assert turns.encode(start)[0] not in first_draft(turns, json.dumps(start))


def test_a_long_text_is_drafted_in_parts(turns):
    text = "message " * 100
    draft = first_draft(turns, json.dumps(text))
    assert len(draft) > 20 and draft == turns.encode(text)[: len(draft)]


def test_free_text_has_no_draft_but_a_call_in_it_has(turns):
    prose = turns.encode("I will look. ")
    assert not any(drafted(turns, {}, prose))
    script = prose + turns.encode(
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "A"}}\n</tool_call> Done.'
    )
    drafts = drafted(turns, {"messages": [say("user", "?")], "tools": TOOLS}, script, TEMPLATE)
    assert not any(drafts[: len(prose) + 1]) and not any(drafts[-3:])
    assert any("weather" in turns.decode(draft) for draft in drafts)


@pytest.mark.parametrize("schema", [RECORD, TREE])
def test_drafts_come_true_and_change_no_sample(schema, turns):
    hows = [{"seed": seed, "max_tokens": 200, "phrases": list(map(turns.encode, CLOSERS))} for seed in range(6)]
    plain, drafting = (
        turns.run([{"request": formatted(schema), "sample": how | more} for how in hows])
        for more in ({}, {"draft": 64})
    )
    assert [answer["reply"] for answer in drafting] == [answer["reply"] for answer in plain]
    pairs = [
        (turns.decode(draft), turns.decode(answer["reply"][position:]))
        for answer in drafting
        for position, draft in enumerate(answer["forced"])
        if draft and answer["reply"][-1:] == turns.encode(EOS)
    ]
    assert len(pairs) > 10 and all(rest.startswith(text) for text, rest in pairs)


@pytest.mark.reference
@pytest.mark.parametrize("vocabulary", ["gpt-2", "refact", "deepseek-llm", "llama-spm"])
def test_drafts_agree_with_real_tokenizers(vocabulary, turns):
    model = public(f"vocab/ggml-vocab-{vocabulary}.gguf")
    names = ["temperature_celsius", "windSpeedKilometres", "precipitation_probability", "is_overcast", "uv_index"]
    schema = {"type": "object", "properties": {name: {"type": "integer"} for name in names}, "required": names}
    (script,) = encode(model, [json.dumps(dict.fromkeys(names, 12))])
    drafts = drafted(turns, formatted(schema), script, model=model)
    right = [draft == script[i : i + len(draft)] for i, draft in enumerate(drafts) if draft]
    assert len(right) > len(script) / 3 and sum(right) >= 0.9 * len(right)
