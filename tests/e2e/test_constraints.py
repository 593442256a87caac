"""Constrained sampling from random logits, judged by the jsonschema package."""

import json

import jsonschema
import pytest
from test_replies import ASKED, CLOCK_CALL, HARMONY, QUESTION, QWEN, QWEN_XML
from text_support import public
from turn_support import EOS, TOOLS, Reply, every_template, source

TREE = {
    "$defs": {
        "node": {
            "type": "object",
            "properties": {
                "value": {"type": "integer"},
                "children": {"type": "array", "items": {"$ref": "#/$defs/node"}},
            },
            "required": ["value", "children"],
            "additionalProperties": False,
        }
    },
    "$ref": "#/$defs/node",
}
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 6},
        "age": {"type": "integer", "minimum": 7, "exclusiveMaximum": 130},
        "kind": {"enum": ["a", "ab", 'q"é', 3, None]},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 3},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "ratio": {"type": "number", "exclusiveMinimum": -0.25, "maximum": 0.3},
        "more": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["name", "age", "tags"],
}
CAT = {"properties": {"is": {"const": "cat"}, "lives": {"type": "integer", "maximum": 9}}, "required": ["lives"]}
DOG = {"properties": {"is": {"const": "dog"}, "tricks": {"type": "array"}}, "required": ["tricks"]}
# Each schema, with values that it must let a model write.
SCHEMAS = [
    ({}, [1.5e-7, "é\n\0🌧", [[], {}], {"a": {"b": [None, True]}}]),
    (TREE, [{"value": 1, "children": [{"value": -2, "children": []}] * 2}]),
    (RECORD, [{"name": "Zoë 🌧", "age": 129, "kind": 'q"é', "tags": ["", "b"], "ratio": -0.2499, "more": {"x": True}}]),
    (
        {"type": "object", "required": ["is"], "anyOf": [CAT, DOG]},
        [{"is": "cat", "lives": -3}, {"is": "dog", "tricks": []}],
    ),
    ({"anyOf": [{"type": "array", "items": {"$ref": "#"}}, {"type": "array", "maxItems": 1}]}, [[[[[[1]]]], []]]),
    (
        {"allOf": [{"type": ["integer", "string"], "minimum": 95}, {"maximum": 1203, "maxLength": 0}]},
        [95, 999, 1203, ""],
    ),
    ({"type": "number", "minimum": 0.001, "maximum": 0.002}, [0.001, 0.00123, 0.002]),
    ({"type": "integer", "exclusiveMaximum": -10}, [-11, -(10**14)]),
    (
        {"type": "array", "prefixItems": [{"const": {"a": [1]}}, {"type": "boolean"}], "items": False, "minItems": 1},
        [[{"a": [1]}]],
    ),
    ({"type": "string", "enum": ["a", "long", 1], "minLength": 2}, ["long"]),
    ({"enum": [*range(200), *(f"a{i:b}" for i in range(200)), "a1", ""]}, [1, 19, 199, "a1", "a11000111", ""]),
    ({"$defs": {"a/b c": {"type": "null"}}, "items": {"$ref": "#/$defs/a~1b%20c"}, "type": "array"}, [[None]]),
    ({"type": "array", "items": {"type": "string", "minLength": 9}, "minItems": 2}, [["123456789"] * 3]),
]


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def sample(turns, template, request, limits, model=None, favour='{}[]",:'):
    favoured = [turns.encode(letter)[0] for letter in favour]
    jobs = [
        {
            "template": template,
            "request": request,
            "sample": {"seed": i, "max_tokens": limit, "favour": favoured * (i % 2)},
        }
        for i, limit in enumerate(limits)
    ]
    answers = turns.run(jobs, model)
    assert [answer["error"] for answer in answers if "error" in answer] == []
    return answers


def follow(turns, template, request, text, limit=2000):
    """What comes out of a model that wants to write `text`."""
    script = turns.encode(text)
    return turns.one(template, request, sample={"seed": 1, "max_tokens": limit, "script": script})


@pytest.mark.parametrize("schema", [schema for schema, _ in SCHEMAS])
def test_random_logits_give_valid_json_within_the_limit(schema, turns):
    replies = [Reply.of(answer) for answer in sample(turns, None, formatted(schema), [*range(32, 56), 300, 300])]
    for reply in replies:
        assert reply.end == "end"
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies}) > 1


@pytest.mark.parametrize("schema, values", SCHEMAS)
@pytest.mark.slow
def test_valid_values_are_not_in_the_way(schema, values, turns):
    for value in values:
        jsonschema.validate(value, schema)
        for indent in [None] if "prefixItems" in schema else [None, 2]:
            text = json.dumps(value, indent=indent, ensure_ascii=False)
            assert Reply.of(follow(turns, None, formatted(schema), text + EOS)) == Reply(text)


def test_number_bounds_are_exact(turns):
    request = formatted({"type": "number", "exclusiveMinimum": -10.5, "maximum": 101.25})
    texts = [str(n) for n in range(-13, 105)] + [f"{n / 100:.2f}" for n in [*range(-1060, -1040), *range(10115, 10135)]]
    jobs = [{"request": request, "sample": {"max_tokens": 20, "script": turns.encode(text + EOS)}} for text in texts]
    written = [text for text, answer in zip(texts, turns.run(jobs), strict=True) if Reply.of(answer).text == text]
    assert written == [text for text in texts if -10.5 < float(text) <= 101.25]


@pytest.mark.parametrize("vocabulary", ["ggml-vocab-llama-spm.gguf", "ggml-vocab-refact.gguf"])
def test_real_vocabularies(vocabulary, turns):
    request = {"messages": QUESTION} | formatted(RECORD)
    for answer in sample(turns, source(QWEN), request, [40, 60, 100], public(f"vocab/{vocabulary}"), favour=""):
        jsonschema.validate(json.loads(Reply.of(answer).text), RECORD)


def test_a_long_value_outlasts_the_matchers_memory(turns):
    schema = {"type": "array", "items": {"type": "string", "minLength": 3000, "maxLength": 5000}, "minItems": 2}
    (answer,) = sample(turns, None, formatted(schema), [6100])
    jsonschema.validate(json.loads(Reply.of(answer).text), schema)


@every_template
@pytest.mark.slow
def test_json_follows_thinking(name, turns):
    request = {"messages": QUESTION, "enable_thinking": True, "response_format": {"type": "json_object"}}
    for answer in sample(turns, source(name), request, [40, 60, 80, 100], favour="<{"):
        reply = Reply.of(answer)
        assert isinstance(json.loads(reply.text), dict) and reply.end == "end"


@every_template
def test_a_required_call_has_valid_arguments(name, turns):
    tools = [*TOOLS, {"name": "file", "parameters": RECORD}, {"name": "grow", "parameters": TREE}]
    schemas = {tool.get("function", tool)["name"]: tool.get("function", tool)["parameters"] for tool in tools}
    for choice in "required", {"type": "function", "function": {"name": "file"}}:
        request = {"messages": QUESTION, "tools": tools, "tool_choice": choice}
        for answer in sample(turns, source(name), request, range(170, 250, 20), favour='{}[]",:<'):
            reply = Reply.of(answer)
            assert reply.calls and not reply.text.strip() and reply.end == "end", turns.decode(answer["reply"])
            assert choice == "required" or [called for called, _ in reply.calls] == ["file"]
            for called, arguments in reply.calls:
                jsonschema.validate(arguments, schemas[called])


NUMBER_OR_TEXT = {"type": ["integer", "string"], "minimum": 5, "maximum": 9}
PAIR_OR_TEXT = {"anyOf": [{"type": "array", "items": {"maximum": 9}, "maxItems": 2}, {"type": "string"}]}
RECORD_OR_TEXT = {"type": ["object", "string"], "properties": {"n": {"type": "null"}}, "required": ["n"]}


@pytest.mark.parametrize(
    "schema, text, value",
    [
        (NUMBER_OR_TEXT, "7", 7),
        (NUMBER_OR_TEXT, "12", "12"),
        (NUMBER_OR_TEXT, '"7"', '"7"'),
        ({"exclusiveMinimum": 0}, "0", "0"),
        ({"anyOf": [{"const": 1}, {"enum": ["2"]}]}, "2", "2"),
        (PAIR_OR_TEXT, "[1, 2]", [1, 2]),
        (PAIR_OR_TEXT, "[1, 20]", "[1, 20]"),
        (PAIR_OR_TEXT, "[1, 2, 3]", "[1, 2, 3]"),
        (RECORD_OR_TEXT, '{"n": null}', {"n": None}),
        (RECORD_OR_TEXT, '{"n": 1}', '{"n": 1}'),
        (RECORD_OR_TEXT, "{}", "{}"),
    ],
)
def test_text_in_a_tag_does_not_become_a_value_that_the_schema_forbids(schema, text, value, turns):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    plain = {"properties": {"a": schema}}
    for parameters in plain, {"allOf": [{"$ref": "#/$defs/plain"}], "$defs": {"plain": plain}}:
        jsonschema.validate({"a": value}, parameters)
        request = ASKED | {"tools": [{"name": "f", "parameters": parameters}], "tool_choice": "required"}
        answer = follow(turns, source(QWEN_XML), request | {"enable_thinking": False}, call + EOS)
        assert Reply.of(answer) == Reply(calls=[("f", {"a": value})])


def test_a_format_leaves_room_for_calls_and_none_forbids_them(turns):
    request = ASKED | formatted(TREE)
    assert Reply.of(follow(turns, source(QWEN), request, CLOCK_CALL + EOS)) == Reply(calls=[("clock", {})])
    answer = follow(turns, source(QWEN), ASKED | {"tool_choice": "none"}, CLOCK_CALL, limit=5)
    assert turns.encode("<tool_call>")[0] not in answer["reply"]


@pytest.mark.parametrize(
    "name, opening, closing",
    [
        (QWEN, "<think>", "</think>"),
        (QWEN_XML, "", "</think>"),
        (HARMONY, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ],
)
@pytest.mark.parametrize("budget", [0, 7])
def test_a_thinking_budget(name, opening, closing, budget, turns):
    request = {"messages": QUESTION, "thinking_budget": budget}
    answer = follow(turns, source(name), request, opening + "~" * 40, limit=40)
    assert turns.decode(answer["reply"]).startswith(opening + "~" * budget + closing + "~~~")
    brief = opening + "~" * (budget // 2) + closing + "~" * 20 + EOS
    assert turns.decode(follow(turns, source(name), request, brief)["reply"]) == brief


def test_keywords_that_are_not_enforced_are_named(turns):
    schema = {"properties": {"a": {"pattern": "x", "title": "A"}, "format": {"items": {"multipleOf": 2}}}}
    assert set(turns.one(None, formatted(schema))["unenforced"].split(", ")) == {"pattern", "multipleOf"}
    assert turns.one(None, formatted(RECORD))["unenforced"] is None
    assert turns.one(None, formatted({"const": [1], "maxItems": 0}))["unenforced"] == "maxItems"
    strict = {"messages": QUESTION, "tools": [{"name": "a", "strict": True}]}
    assert turns.one(source(QWEN), strict)["unenforced"] == "strict"


@pytest.mark.parametrize(
    "schema, words",
    [
        ({"$ref": "#/$defs/absent"}, "#/$defs/absent"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "text"}, '"type"'),
        ({"enum": 3}, '"enum"'),
        ({"properties": {"a": 3}}, "must be an object"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value"),
        ({"enum": list(range(5000))}, "4096"),
        (json.loads('{"items":' * 200 + "{}" + "}" * 200), "too deep"),
        ({"allOf": [{"anyOf": [{"minimum": j} for j in range(9)]} for _ in range(9)]}, "too"),
    ],
)
def test_schemas_that_cannot_be_used(schema, words, turns):
    assert words in turns.one(None, formatted(schema))["error"]
