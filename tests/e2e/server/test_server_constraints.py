"""Formats, grammars and tool choices in the server's APIs, with a model that recites scripts."""

import base64
import json

import jsonschema
import openai
import pytest
import scripted_model
from server_support import WEATHER, Server, user
from test_server_apis import HELLO, TOOLS, chat, message, response, streaming

SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}, "pick": {"$ref": "#/$defs/pick"}},
    "required": ["sure", "pick"],
    "additionalProperties": False,
    "$defs": {"pick": {"anyOf": [{"enum": ["a", "THE END"]}, {"type": "null"}]}},
}
FORMAT = {"type": "json_schema", "name": "answer", "schema": SCHEMA}
CHAT_FORMAT = {"type": "json_schema", "json_schema": FORMAT}
# A tool whose call must come to an end, whatever the model would like to say.
CITIES = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
NARROW = WEATHER | {"parameters": CITIES}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = scripted_model.write(tmp_path_factory.mktemp("scripted") / "scripted.gguf")
    with Server(model.parent, model, "-c", 2048, "-n", 600, "--reasoning", "off") as running:
        yield running


def text_of(server, script="text", **extra):
    return chat(server, script, extra=extra).choices[0].message.content


def test_formats_hold_a_model_that_wants_to_say_otherwise(server):
    texts = [
        text_of(server, response_format=CHAT_FORMAT),
        text_of(server, json_schema=SCHEMA),
        text_of(server, guided_json=json.dumps(SCHEMA)),
        text_of(server, structured_outputs={"json": SCHEMA}),
        message(server, "text", output_config={"format": FORMAT}).content[0].text,
        response(server, "text", text={"format": FORMAT}).output_text,
    ]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_the_spellings_of_llama_cpp_and_vllm(server):
    assert text_of(server, grammar='root ::= "Hello" "!"{2}') == "Hello!!"
    assert text_of(server, guided_choice=['say "no"\n']) == 'say "no"\n'
    assert text_of(server, guided_regex="x{3}") == "xxx"
    assert text_of(server, n_predict=2) == "Hello the"
    assert text_of(server, grammar="", typical_p=1, mirostat=0, dry_multiplier=0) == HELLO
    assert text_of(server, logit_bias=[[65, 100]], max_tokens=2) == "AA"
    assert text_of(server, logit_bias=[["B", 100]], max_tokens=2) == "BB"
    completion = server.json("/v1/completions", {"prompt": "x", "grammar": 'root ::= "y"'})
    assert completion["choices"][0]["text"] == "y"


def raw_stream(server, path, body):
    lines = server.request(path, body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@streaming
@pytest.mark.parametrize("limit", [1, 2])
def test_an_answer_that_is_cut_says_so(server, limit, stream):
    begun = "".join(scripted_model.SCRIPTS["record"][:limit])
    choice = chat(server, "record", stream, max_tokens=limit, extra={"response_format": CHAT_FORMAT}).choices[0]
    assert (choice.message.content, choice.finish_reason) == (begun, "length")
    reply = message(server, "record", stream, max_tokens=limit, output_config={"format": FORMAT})
    assert (reply.content[0].text, reply.stop_reason) == (begun, "max_tokens")
    reply = response(server, "record", stream, max_output_tokens=limit, text={"format": FORMAT})
    assert (reply.output_text, reply.status) == (begun, "incomplete")


@streaming
def test_a_stop_string_inside_json_is_no_normal_finish(server, stream):
    choice = chat(server, "record", stream, stop="END", extra={"response_format": CHAT_FORMAT}).choices[0]
    assert choice.finish_reason == "length"
    reply = message(server, "record", stream, stop_sequences=["END"], output_config={"format": FORMAT})
    assert reply.stop_reason == "max_tokens"


@streaming
def test_a_call_that_is_cut_is_not_delivered(server, stream):
    tools = [{"type": "function", "function": WEATHER | {"name": "mcp__maps__locate"}}]
    for choice in "auto", "required":
        cut = chat(server, "namespaced call", stream, max_tokens=1, extra={"tools": tools, "tool_choice": choice})
        assert (cut.choices[0].message.tool_calls, cut.choices[0].finish_reason) == (None, "length")


def test_a_value_that_fails_the_final_check_is_an_error(server):
    unique = {"json_schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.UnprocessableEntityError, match="uniqueItems") as refusal:
        text_of(server, "twice", **unique)
    assert refusal.value.code == "constraint_violated"
    events = raw_stream(
        server, "/v1/chat/completions", {"messages": [user("Hi")]} | unique | scripted_model.choose("twice")
    )
    assert "uniqueItems" in events[-1]["error"]["message"]
    assert not any(choice["finish_reason"] for event in events[:-1] for choice in event["choices"])


def test_tool_choice(server):
    tools = [{"type": "function", "function": NARROW}, {"type": "function", "function": NARROW | {"name": "other"}}]
    single = {"tools": tools, "parallel_tool_calls": False}
    forced = chat(server, "text", tool_choice="required", **single).choices[0].message
    jsonschema.validate(json.loads(forced.tool_calls[0].function.arguments), CITIES)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    assert chat(server, "call", tool_choice=allowed, **single).choices[0].message.tool_calls[0].function.name == "other"
    named = {"type": "tool", "name": "weather"}
    reply = message(server, "text", tools=[{"name": "weather", "input_schema": CITIES}], tool_choice=named)
    assert "city" in reply.content[-1].input
    named = {"type": "function", "name": "weather"}
    assert (
        response(server, "text", tools=[{"type": "function", **NARROW}], tool_choice=named).output[-1].name == "weather"
    )
    assert not chat(server, "call", tools=TOOLS["chat"], tool_choice="none").choices[0].message.tool_calls
    reply = chat(server, "two calls", tools=TOOLS["chat"], parallel_tool_calls=False)
    assert len(reply.choices[0].message.tool_calls) == 1


def test_legacy_functions(server):
    choice = chat(server, "call", functions=[WEATHER]).choices[0]
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "weather")
    call = {"name": "weather", "arguments": choice.message.function_call.arguments}
    old = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "weather", "content": "Rain"}]
    new = [
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    ]
    assert same_prompt(server, [user("Old?"), *old], [user("Old?"), *new])


def same_prompt(server, first, second):
    """Whether the second is found whole in the cache after the first."""
    tokens = chat(server, "text", messages=first).usage.prompt_tokens
    usage = chat(server, "text", messages=second).usage
    return (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (tokens, tokens - 1)


def prompt_tokens(server, *messages):
    return chat(server, "text", messages=list(messages)).usage.prompt_tokens


def test_a_name_reaches_the_template(tmp_path):
    (tmp_path / "chat.jinja").write_text(
        "{% for message in messages %}{{ message.name }}{{ message.content }}{% endfor %}"
    )
    model = scripted_model.write(tmp_path / "scripted.gguf")
    with Server(tmp_path, model, "--chat-template-file", tmp_path / "chat.jinja") as named:
        assert prompt_tokens(named, user("Hi") | {"name": "Annabel"}) == len("AnnabelHi")


def test_files_and_custom_calls_reach_the_prompt(server):
    def attached(data):
        url = "data:text/plain;base64," + base64.b64encode(data).decode()
        return user([{"type": "file", "file": {"filename": "a.txt", "file_data": url}}])

    text = "Café " * 20
    assert prompt_tokens(server, attached(text.encode())) > len(text)
    assert same_prompt(server, [attached(text.encode())], [attached(text.encode("utf-16"))])

    def called(call):
        return [user("Patch."), {"role": "assistant", "tool_calls": [{"id": "c"} | call]}, user("So?")]

    custom = {"type": "custom", "custom": {"name": "patch", "input": "*** Begin"}}
    function = {"type": "function", "function": {"name": "patch", "arguments": '{"input": "*** Begin"}'}}
    assert same_prompt(server, called(custom), called(function))


def test_a_schema_that_could_never_fit_is_not_told_to_try_again(server):
    strings = {f"p{i}": {"type": "string", "pattern": f"^a{{{i % 50}}}b{i}$"} for i in range(4000)}
    body = {"messages": [user("Hi")], "json_schema": {"properties": strings}}
    assert "the limit for all requests" in server.json("/v1/chat/completions", body, expect=413)["error"]["message"]
