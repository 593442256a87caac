"""Constrained sampling from random logits, judged by the jsonschema package."""

import json

import jsonschema
import pytest
from test_replies import ASKED, CLOCK_CALL, HARMONY, QUESTION, QWEN, QWEN_XML, rendered_reply
from text_support import public
from turn_support import CLOSERS, EOS, TOOLS, Reply, every_template, formatted, source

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


def finished(answers):
    """The replies that came to their end within the limit."""
    return [reply for reply in map(Reply.of, answers) if reply.end == "end"]


@pytest.mark.parametrize("schema", [schema for schema, _ in SCHEMAS])
def test_random_logits_give_valid_json(schema, turns):
    replies = finished(turns.sample(None, formatted(schema), 24))
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies}) > 1


@pytest.mark.parametrize("schema, values", SCHEMAS)
@pytest.mark.slow
def test_valid_values_are_not_in_the_way(schema, values, turns):
    for value in values:
        jsonschema.validate(value, schema)
        for indent in [None] if "prefixItems" in schema else [None, 2]:
            text = json.dumps(value, indent=indent, ensure_ascii=False)
            assert Reply.of(turns.follow(None, formatted(schema), text + EOS)) == Reply(text)


def test_number_bounds_are_exact(turns):
    request = formatted({"type": "number", "exclusiveMinimum": -10.5, "maximum": 101.25})
    texts = [str(n) for n in range(-13, 105)] + [f"{n / 100:.2f}" for n in [*range(-1060, -1040), *range(10115, 10135)]]
    assert turns.allowed(request, texts) == [text for text in texts if -10.5 < float(text) <= 101.25]


@pytest.mark.reference
@pytest.mark.parametrize("vocabulary", ["ggml-vocab-llama-spm.gguf", "ggml-vocab-refact.gguf"])
def test_real_vocabularies(vocabulary, turns):
    schema = RECORD | {"properties": {name: RECORD["properties"][name] for name in ("name", "age", "kind")}}
    schema["required"] = ["name", "age"]
    answers = turns.sample(None, formatted(schema), 6, phrases=[], model=public(f"vocab/{vocabulary}"))
    assert len(finished(answers)) >= 3
    for reply in finished(answers):
        jsonschema.validate(json.loads(reply.text), schema)


def test_a_long_value_outlasts_the_matchers_memory(turns):
    schema = {"type": "array", "items": {"type": "string", "minLength": 3000, "maxLength": 5000}, "minItems": 2}
    (reply,) = finished(turns.sample(None, formatted(schema | {"maxItems": 2}), 1, limit=11000))
    jsonschema.validate(json.loads(reply.text), schema)


@every_template
@pytest.mark.slow
def test_json_follows_thinking(name, turns):
    request = {"messages": QUESTION, "enable_thinking": True, "response_format": {"type": "json_object"}}
    replies = finished(turns.sample(source(name), request, 8))
    assert replies and all(isinstance(json.loads(reply.text), dict) for reply in replies)


def closing_phrases(name):
    """What follows each value of a call in this template, so that a random model can end its values."""
    text, _ = rendered_reply(name, Reply(calls=[("get_weather", {"city": "VALUE", "code": "VALUE"})]))
    return [*CLOSERS, *(after for after in text.split("VALUE")[1:] if after)]


@every_template
def test_a_required_call_has_valid_arguments(name, turns, lenient):
    tools = [*TOOLS, {"name": "file", "parameters": RECORD}, {"name": "grow", "parameters": TREE}]
    schemas = {tool.get("function", tool)["name"]: tool.get("function", tool)["parameters"] for tool in tools}
    for choice in "required", {"type": "function", "function": {"name": "file"}}:
        request = {"messages": QUESTION, "tools": tools, "tool_choice": choice, "enable_thinking": False}
        answers = turns.sample(source(name), request, 8, 600, closing_phrases(name))
        assert [answer["unfit"] for answer in answers if "unfit" in answer] == []
        assert finished(answers)
        for reply in finished(answers):
            assert reply.calls and not reply.text.strip()
            assert choice == "required" or [called for called, _ in reply.calls] == ["file"]
            for called, arguments in reply.calls:
                jsonschema.validate(arguments, schemas[called])


@every_template
@pytest.mark.slow
def test_a_call_that_the_model_opens_is_held_to_the_tools(name, turns, lenient):
    """The model begins a call of its own accord, and then babbles."""
    text, _ = rendered_reply(name, Reply(calls=[("get_weather", {"city": "Oslo"})]))
    if "get_weather" not in text or "Llama" in name:
        pytest.skip("this template writes no marker that opens a call")
    script = turns.encode(text[: text.rindex("get_weather") + len("get")])
    phrases = [turns.encode(phrase) for phrase in closing_phrases(name)]
    hows = [{"seed": seed, "max_tokens": 400, "script": script, "phrases": phrases} for seed in range(6)]
    answers = turns.run([{"template": source(name), "request": ASKED, "sample": how} for how in hows])
    assert [answer["unfit"] for answer in answers if "unfit" in answer] == []
    calls = [reply.calls[0] for reply in map(Reply.of, answers) if reply.calls]
    assert len(calls) >= 3
    for called, arguments in calls:
        assert called == "get_weather"
        jsonschema.validate(arguments, TOOLS[0]["function"]["parameters"])


@every_template
@pytest.mark.slow
def test_a_call_at_the_limit_is_whole_or_absent(name, turns, lenient):
    call = ("get_weather", {"city": "/home/me/project/build/tmp/cache", "limit": 1250000})
    text, _ = rendered_reply(name, Reply(calls=[call]))
    if "get_weather" not in text:
        pytest.skip("this template writes no calls")
    script = turns.encode(text)
    for choice in "auto", "required":
        request = ASKED | {"tool_choice": choice}
        hows = [{"max_tokens": limit, "script": script} for limit in range(len(script) // 2, len(script) + 1)]
        answers = turns.run([{"template": source(name), "request": request, "sample": how} for how in hows])
        replies = [Reply.of(answer) for answer in answers]
        assert all(reply.calls in ([], [call]) for reply in replies)
        assert replies[0].end is None and not replies[0].calls
        assert choice == "required" or replies[-1].calls == [call]


def test_json_is_not_hurried_to_its_end(turns):
    text = '{"amount": 1250000}'
    request = formatted({"properties": {"amount": {"type": "integer"}}})
    for limit in range(1, len(turns.encode(text))):
        reply = Reply.of(turns.follow(None, request, text + EOS, limit))
        assert text.startswith(reply.text) and reply.end is None


def test_a_stop_string_inside_a_value_cuts_it_short(turns):
    request = formatted({"type": "object"}) | {"stop": "END"}
    assert turns.follow(None, request, '{"a": "THE END"}' + EOS)["cut_short"]
    assert "cut_short" not in turns.follow(None, {"stop": "END"}, "THE END" + EOS)


@pytest.mark.reference
def test_allowed_tools_narrow_the_choice(turns):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    request = ASKED | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}, "enable_thinking": False}
    replies = finished(turns.sample(source(QWEN), request, 8))
    assert {called for reply in replies for called, _ in reply.calls} == {"clock"}
    assert "get_weather" in turns.prompt(source(QWEN), request)


@pytest.mark.reference
def test_only_a_strict_tool_is_refused_for_its_schema(turns):
    tool = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/absent"}}}}
    assert "error" not in turns.one(source(QWEN), ASKED | {"tools": [tool]})
    assert "#/absent" in turns.one(source(QWEN), ASKED | {"tools": [tool | {"strict": True}]})["error"]


NUMBER_OR_TEXT = {"type": ["integer", "string"], "minimum": 5, "maximum": 9}
PAIR_OR_TEXT = {"anyOf": [{"type": "array", "items": {"maximum": 9}, "maxItems": 2}, {"type": "string"}]}
RECORD_OR_TEXT = {"type": ["object", "string"], "properties": {"n": {"type": "null"}}, "required": ["n"]}


@pytest.mark.reference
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
        answer = turns.follow(source(QWEN_XML), request | {"enable_thinking": False}, call + EOS)
        assert Reply.of(answer) == Reply(calls=[("f", {"a": value})])


@pytest.mark.reference
def test_a_format_leaves_room_for_calls_and_none_forbids_them(turns):
    request = ASKED | formatted(TREE)
    assert Reply.of(turns.follow(source(QWEN), request, CLOCK_CALL + EOS)) == Reply(calls=[("clock", {})])
    answer = turns.follow(source(QWEN), ASKED | {"tool_choice": "none"}, CLOCK_CALL, limit=5)
    assert turns.encode("<tool_call>")[0] not in answer["reply"]


@pytest.mark.reference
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
    answer = turns.follow(source(name), request, opening + "~" * 40, limit=40)
    assert turns.decode(answer["reply"]).startswith(opening + "~" * budget + closing + "~~~")
    brief = opening + "~" * (budget // 2) + closing + "~" * 20 + EOS
    assert turns.decode(turns.follow(source(name), request, brief)["reply"]) == brief


def test_keywords_that_wait_for_the_finished_value_are_named(turns):
    request = formatted({"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}})
    assert turns.one(None, request)["unenforced"] == "uniqueItems"
    assert turns.one(None, formatted(RECORD))["unenforced"] is None
    assert "unfit" not in turns.follow(None, request, '{"a": [1, 2]}' + EOS)
    assert '"uniqueItems" at /a' in turns.follow(None, request, '{"a": [1, 1]}' + EOS)["unfit"]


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
        ({"pattern": "("}, "pattern"),
        ({"$dynamicRef": "#a"}, "$dynamicRef"),
        ({"enum": list(range(5000))}, "4096"),
        (json.loads('{"items":' * 200 + "{}" + "}" * 200), "too deep"),
        ({"allOf": [{"anyOf": [{"minimum": j} for j in range(9)]} for _ in range(9)]}, "too"),
    ],
)
def test_schemas_that_cannot_be_used(schema, words, turns):
    assert words in turns.one(None, formatted(schema))["error"]
