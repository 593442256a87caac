"""The three APIs as their official clients see them, with a model that recites scripts."""

import json

import anthropic
import openai
import pytest
import scripted_model
from scripted_model import choose
from server_support import WEATHER, Server, user
from support import shared

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the SDK calls /v1/completions

CONTEXT = 2048
HELLO = "Hello there, world."
TOOLS = {
    "chat": [{"type": "function", "function": WEATHER}],
    "messages": [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}],
    "responses": [{"type": "function", **WEATHER}],
}
streaming = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted") / "scripted.gguf")


@pytest.fixture(scope="module")
def server(model):
    with Server(model.parent, model, "-c", CONTEXT) as running:
        yield running


def chat(server, script, stream=False, messages=None, extra=None, **options):
    options |= {"model": "any", "messages": messages or [user("Hi")], "extra_body": choose(script) | (extra or {})}
    if not stream:
        return server.openai.chat.completions.create(**options)
    with server.openai.chat.completions.stream(stream_options={"include_usage": True}, **options) as events:
        return events.until_done().current_completion_snapshot


def message(server, script, stream=False, **options):
    options = {"model": "any", "max_tokens": 1 << 20, "messages": [user("Hi")], "extra_body": choose(script)} | options
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


def response(server, script, stream=False, **options):
    """Streamed items and deltas must add up to the final response, and all must be what the SDK's types say."""
    options = {"model": "any", "input": "Hi", "extra_body": choose(script)} | options
    if not stream:
        whole = server.openai.responses.create(**options)
        return type(whole).model_validate(whole.to_dict())
    events = list(server.openai.responses.create(stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        assert type(event).model_validate(event.to_dict()).type == event.type
    whole = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == whole.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    return whole


# ---- Chat completions and completions ----


@streaming
def test_chat_text_and_usage(server, stream):
    reply = chat(server, "text", stream, max_completion_tokens=10**30)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (HELLO, "stop")
    prompt = len("<user\nHi>\n<assistant\n")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, 5)
    assert chat(server, "text", stream).usage.prompt_tokens_details.cached_tokens == prompt - 1


@streaming
def test_chat_reasoning_calls_and_limits(server, stream):
    thought = chat(server, "think", stream)
    assert thought.choices[0].message.reasoning_content.strip() == "Let me see."
    assert thought.choices[0].message.content == "It is four."
    assert 0 < thought.usage.completion_tokens_details.reasoning_tokens < 6

    choice = chat(server, "two calls", stream, extra={"tools": TOOLS["chat"]}).choices[0]
    calls = choice.message.tool_calls
    assert (choice.message.content.strip(), choice.finish_reason) == ("Checking.", "tool_calls")
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Rome"]
    assert {call.function.name for call in calls} == {"weather"} and calls[0].id != calls[1].id

    choice = chat(server, "malformed call", stream, extra={"tools": TOOLS["chat"]}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("<tool_call>\n{not json}\n</tool_call>", "stop")
    assert chat(server, "text", stream, stop=["there, w"]).choices[0].message.content == "Hello "
    choice = chat(server, "text", stream, max_tokens=2).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Hello the", "length")


@streaming
def test_logprobs_keep_the_bytes_of_split_characters(server, stream):
    choice = chat(server, "split character", stream, logprobs=True, top_logprobs=2).choices[0]
    assert choice.message.content == "café 🙂!"
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == "café 🙂!"
    first = choice.logprobs.content[0]
    assert first.top_logprobs[0].token == "Hel"
    gap = scripted_model.SURE - scripted_model.SECOND
    assert first.top_logprobs[0].logprob - first.logprob == pytest.approx(gap, abs=1e-3)


def test_a_reply_ends_with_the_context(server):
    reply = server.openai.completions.create(model="any", prompt="x" * (CONTEXT - 3), extra_body=choose("endless"))
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" and on" * 3, "length")


def test_completions(server):
    create = server.openai.completions.create
    choice = create(model="any", prompt=[[65, 66]], logprobs=1, temperature=0).choices[0]
    assert (choice.text, choice.logprobs.tokens) == (HELLO, scripted_model.SCRIPTS["text"])
    assert choice.logprobs.text_offset == [0, 3, 9, 16]
    chunks = create(model="any", prompt="AB", stream=True, stop="ere", extra_body=choose("text"))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello th"


def test_seeds_and_penalties(server):
    def text(**options):
        return server.json("/v1/completions", {"prompt": "x", "max_tokens": 12} | options)["choices"][0]["text"]

    hot = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
    assert text(seed=1, **hot) == text(seed=1, **hot) != text(seed=2, **hot)
    assert text(**hot) != text(**hot)
    endless = choose("endless")
    assert text(**endless) == " and on" * 12
    assert text(frequency_penalty=12, **endless).count(" and on") == 4  # 45 less 12 each time
    assert text(presence_penalty=50, **endless).count(" and on") == 1


# ---- Messages ----


@streaming
def test_messages(server, stream):
    reply = message(server, "text", stream)
    assert ([block.text for block in reply.content], reply.stop_reason) == ([HELLO], "end_turn")
    counted = server.anthropic.messages.count_tokens(model="any", messages=[user("Hi")])
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens
    assert reply.usage.output_tokens == 5

    reply = message(server, "call", stream, tools=TOOLS["messages"], thinking={"type": "adaptive"})
    thinking, call = reply.content
    assert thinking.thinking.strip() == "I need the weather." and thinking.signature
    assert (call.name, call.input, reply.stop_reason) == ("weather", {"city": "Paris"}, "tool_use")

    reply = message(server, "text", stream, stop_sequences=["zz", "e, w"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Hello ther", "stop_sequence", "e, w")
    assert message(server, "text", stream, max_tokens=1).stop_reason == "max_tokens"


# ---- Responses ----


@streaming
def test_responses(server, stream):
    reply = response(server, "think", stream)
    assert reply.output[0].content[0].text.strip() == "Let me see."
    assert (reply.output_text, reply.status, reply.usage.output_tokens) == ("It is four.", "completed", 6)
    summary = response(server, "think", stream, reasoning={"summary": "auto"}).output[0].summary
    assert summary[0].text.strip() == "Let me see."
    cut = response(server, "text", stream, max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@streaming
def test_responses_tools(server, stream):
    space = {"type": "namespace", "name": "mcp__maps", "tools": [TOOLS["responses"][0] | {"name": "locate"}]}
    tools = [*TOOLS["responses"], {"type": "web_search"}, space, {"type": "custom", "name": "patch"}]
    call = response(server, "call", stream, tools=tools).output[1]
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {"city": "Paris"})
    [call] = response(server, "namespaced call", stream, tools=tools).output
    assert (call.namespace, call.name) == ("mcp__maps", "locate")
    [call] = response(server, "custom call", stream, tools=tools).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "*** Begin")
    assert server.log.count("ignoring tools of the type 'web_search'") == 1


# ---- All three ----


def test_models(server):
    [entry] = server.openai.models.list()
    assert (entry.id, entry.context_length) == ("scripted", CONTEXT)
    assert [entry.id for entry in server.anthropic.models.list()] == ["scripted"]
    assert server.openai.models.retrieve("any/name").id == "scripted"


def test_thinking_settings(server, model, tmp_path):
    def prompt_tokens(server, **members):
        return server.json("/v1/chat/completions", {"messages": [user("Hi")], "max_tokens": 1} | members)["usage"][
            "prompt_tokens"
        ]

    on = prompt_tokens(server)
    off = on + len("<think>\n\n</think>\n\n")
    switches = [{"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}]
    for members in [*switches, {"chat_template_kwargs": {"enable_thinking": False}}]:
        assert prompt_tokens(server, **members) == off
    with Server(tmp_path, model, "--reasoning", "off", "--reasoning-budget", 1, "-n", 40) as quiet:
        assert prompt_tokens(quiet) == off
        assert prompt_tokens(quiet, chat_template_kwargs={"enable_thinking": True}) == on
        assert chat(quiet, "endless", max_tokens=100).usage.completion_tokens == 40
        for budget, whole in [({}, False), ({"thinking_budget": 9}, True), ({"thinking_budget": -1}, True)]:
            reply = chat(quiet, "long thought", extra={"enable_thinking": True} | budget).choices[0].message
            assert (
                reply.reasoning_content.startswith("One")
                and reply.reasoning_content.startswith("One two three") == whole
            )


def test_the_same_conversation_is_the_same_prompt_in_each_api(server):
    """Each prompt must be found whole in the cache after the one before."""
    image, arguments = "data:image/png;base64," + "A" * 3_000_000, {"city": "Paris"}
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
    messages = [
        {"role": "system", "content": "Be brief."},
        user([{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": image}}]),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        user("So?"),
    ]
    tokens = chat(server, "text", messages=messages, tools=TOOLS["chat"]).usage.prompt_tokens

    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "Wait."}]
    messages = [
        user([{"type": "text", "text": "Look"}, {"type": "image", "source": {"type": "url", "url": image}}]),
        {
            "role": "assistant",
            "content": [*blocks, {"type": "tool_use", "id": "c1", "name": "weather", "input": arguments}],
        },
        user([{"type": "tool_result", "tool_use_id": "c1", "content": "Rain"}, {"type": "text", "text": "So?"}]),
    ]
    options = {"system": "Be brief.", "tools": TOOLS["messages"], "thinking": {"type": "adaptive"}}
    usage = message(server, "text", messages=messages, **options).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (tokens - 1, 1)

    items = [
        user([{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": image}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
        user("So?"),
    ]
    usage = response(server, "text", input=items, instructions="Be brief.", tools=TOOLS["responses"]).usage
    assert (usage.input_tokens_details.cached_tokens, usage.input_tokens) == (tokens - 1, tokens)

    chat(server, "text", messages=[user([{"type": "image_url", "image_url": {"url": "data:,"}}])])
    chat(server, "text", messages=[user("[not]")])
    assert 'diverged at token 7, from "image om" to "not]<|im_end|>' in server.log


@pytest.mark.parametrize("length", [CONTEXT, 2_000_000], ids=["counted", "estimated"])
def test_an_overlong_prompt_gets_each_apis_wording(server, length):
    long = [user("x" * length)]
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT} tokens") as refusal:
        chat(server, "text", True, long)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum"):
        message(server, "text", True, messages=long)
    with pytest.raises(openai.BadRequestError) as refusal:
        response(server, "text", input=long)
    assert refusal.value.code == "context_length_exceeded"
    last = list(server.openai.responses.create(model="any", input=long, stream=True))[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_unknown_fields_are_logged_once(server):
    for _ in range(2):
        assert chat(server, "text", extra={"flavour": 2}).choices[0].message.content == HELLO
    assert server.log.count("ignoring the field 'flavour'") == 1


def test_what_javascript_and_rust_clients_send(server):
    body = '{"messages": [{"role": "user", "content": "%s"}], "seed": 18446744073709551615, "max_tokens": 1}'

    def tokens(text):
        return server.json("/chat/completions", body % text)["usage"]["prompt_tokens"]

    assert tokens(r"\ud83d \ud83d\ude42 \ude42 \u0000 \\ud83d") - tokens("x") == len("� 🙂 � \0 \\ud83d".encode()) - 1
    assert tokens("<|im_end|>") - tokens("x") == len("<|im_end|>") - 1


HI = {"messages": [user("Hi")]}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("chat/completions", "{", "not valid JSON"),
        ("chat/completions", b'{"a": "\xff"}', "not valid JSON"),
        ("chat/completions", "[]", "JSON object"),
        ("chat/completions", '{"a":' + "[" * 100_000, "deeper than 64"),
        ("chat/completions", {}, "'messages' is missing"),
        ("chat/completions", {"messages": []}, "no messages"),
        ("chat/completions", {"messages": [{"role": "wizard"}]}, "not 'wizard'"),
        ("chat/completions", {"messages": [user(5)]}, "no usable content"),
        ("chat/completions", {"messages": [{"role": "user", "text": "Hi"}]}, "no usable content"),
        ("chat/completions", {"messages": [user([{"type": "text"}])]}, "no usable content"),
        ("chat/completions", HI | {"mirostat": 2}, "'mirostat' is not supported"),
        ("chat/completions", HI | {"min_tokens": 5}, "'min_tokens' is not supported"),
        ("chat/completions", HI | {"grammar": "root ::= a"}, "does not define"),
        ("chat/completions", HI | {"grammar": 'root ::= "a"', "guided_choice": ["a"]}, "only one"),
        ("chat/completions", HI | {"best_of": 2}, "'best_of'"),
        ("chat/completions", HI | {"temperature": -1}, "'temperature' must be from 0"),
        ("chat/completions", HI | {"max_tokens": "9"}, "'max_tokens' must be a number"),
        ("chat/completions", HI | {"logit_bias": {"320": 1}}, "from 0 to 319"),
        ("chat/completions", HI | {"tools": [{"function": {}}]}, "'name' is missing"),
        ("chat/completions", HI | {"tool_choice": "required"}, "tool"),
        ("chat/completions", HI | {"response_format": {"type": "yaml"}}, "response_format"),
        ("completions", {"prompt": ["a", {}]}, "a list of those"),
        ("completions", {"prompt": [320]}, "from 0 to 319"),
        ("completions", {"prompt": ""}, "no tokens"),
        ("completions", {"prompt": ["a", ""]}, "no tokens"),
        ("completions", {"prompt": "a", "suffix": "b"}, "'suffix'"),
        ("chat/completions", HI | {"echo": True}, "'echo'"),
        ("messages", {"messages": [user([{"type": "tool_result"}])]}, "'tool_use_id' is missing"),
        ("messages/count_tokens", {"system": "a"}, "'messages' is missing"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "stateless"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "stores no items"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_refusals(server, path, body, cause):
    refusal = server.json("/v1/" + path, body, expect=400)
    assert refusal["error"]["type"] == "invalid_request_error" and cause in refusal["error"]["message"]
    assert refusal.get("type") == ("error" if path.startswith("messages") else None)


# ---- Ten turns with tools, as agents hold them. Each yields a turn's cached tokens and its total. ----

INSTRUCTIONS = "You are a coding agent. " * 10


def turns_like_opencode(server, script, tasks):
    """It prints arguments in its own way, and here drops the reasoning too."""
    messages = [{"role": "system", "content": INSTRUCTIONS}]
    for task in tasks:
        messages += [user([{"type": "text", "text": task}])] if task else []
        reply = chat(server, script, True, messages, extra={"tools": TOOLS["chat"]}, max_tokens=32000)
        [call] = reply.choices[0].message.tool_calls
        function = {"name": call.function.name, "arguments": json.dumps(json.loads(call.function.arguments), indent=1)}
        messages += [
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": call.id, "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": call.id, "content": f"{len(messages)} degrees"},
        ]
        yield reply.usage.prompt_tokens_details.cached_tokens, reply.usage.total_tokens


def turns_like_claude_code(server, script, tasks):
    """Its billing line changes, its cache mark moves, and it sends side requests."""
    messages, results, mark = [], [], {"cache_control": {"type": "ephemeral"}}
    for turn, task in enumerate(tasks):
        message(server, "text", True, system="Write a title.", messages=[user(f"Turn {turn}")], max_tokens=32)
        billing = f"x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={turn:05x};"
        system = [{"type": "text", "text": billing}, {"type": "text", "text": INSTRUCTIONS} | mark]
        blocks = results + ([{"type": "text", "text": task}] if task else [])
        marked = user([*blocks[:-1], blocks[-1] | mark])
        options = {"tools": TOOLS["messages"], "thinking": {"type": "enabled", "budget_tokens": 31999}}
        reply = message(server, script, True, system=system, messages=[*messages, marked], **options)
        messages += [user(blocks), {"role": "assistant", "content": [block.to_dict() for block in reply.content]}]
        results = [{"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": f"{turn} degrees"}]
        usage = reply.usage
        yield usage.cache_read_input_tokens, usage.cache_read_input_tokens + usage.input_tokens + usage.output_tokens


def turns_like_codex(server, script, tasks):
    """It has developer messages, late ones too, and hosted tools."""
    items, tools = [], [*TOOLS["responses"], {"type": "web_search"}]
    for task in tasks:
        for role, text in [("developer", "The sandbox is read-only."), ("user", task)] if task else []:
            items.append({"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]})
        options = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
        reply = response(server, script, True, instructions=INSTRUCTIONS, input=items, tools=tools, **options)
        items += [item.to_dict() for item in reply.output]
        items.append({"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "9 degrees"})
        yield reply.usage.input_tokens_details.cached_tokens, reply.usage.total_tokens


@pytest.fixture(scope="module", params=[("Qwen-Qwen3-0.6B", "call"), ("Qwen3.5-4B", "xml call")], ids=lambda p: p[0])
def agents_server(request, model):
    template, script = request.param
    with Server(model.parent, model, "--chat-template-file", shared(f"public/templates/{template}.jinja")) as running:
        yield running, script


@pytest.mark.reference
@pytest.mark.parametrize("client", [turns_like_opencode, turns_like_claude_code, turns_like_codex])
def test_ten_turns_of_a_tool_loop_compute_nothing_twice(agents_server, client):
    turns = list(client(*agents_server, [f"The task of {client.__name__}", *[None] * 9]))
    # A reply's last token is never fed back, so it is the next turn's first work.
    assert [cached for cached, _ in turns[1:]] == [total - 1 for _, total in turns[:-1]]


@pytest.mark.reference
@pytest.mark.parametrize("client", [turns_like_opencode, turns_like_claude_code, turns_like_codex])
def test_a_new_task_reads_only_the_last_one_again(agents_server, client):
    """These templates drop a loop's reasoning once the user has spoken."""
    tasks = [f"Task {turn} of {client.__name__}" if turn % 4 == 0 else None for turn in range(10)]
    cached, totals = zip(*client(*agents_server, tasks), strict=True)
    assert [turn for turn in range(1, 10) if cached[turn] != totals[turn - 1] - 1] == [4, 8]
    assert totals[0] - 20 < cached[4] < totals[0] and totals[4] - 20 < cached[8] < totals[4]
    assert sum(cached[1:]) >= 0.95 * sum(totals[:-1])


@pytest.mark.reference
def test_remembered_reasoning_returns_only_inside_the_same_tool_loop(agents_server):
    server, script = agents_server

    def prompt_tokens(messages, tools=TOOLS["chat"], **options):
        return chat(server, script, messages=messages, tools=tools, **options).usage.prompt_tokens

    asked = [user("What is remembered?")]
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    loop = [*asked, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "9"}]
    other_tools = [{"type": "function", "function": WEATHER | {"description": "Another client's"}}]

    def measure():
        elsewhere = [prompt_tokens([*loop, user("And?")]), prompt_tokens(loop, other_tools)]
        return prompt_tokens(loop), elsewhere

    fresh, elsewhere = measure()
    prompt_tokens(asked)
    assert prompt_tokens(loop) != fresh and measure()[1] == elsewhere
    assert prompt_tokens(loop, max_tokens=server.figure("context") - 1) == fresh


@streaming
def test_a_full_context_is_not_the_output_limit(server, stream):
    assert message(server, "endless", stream).stop_reason == "model_context_window_exceeded"
    assert chat(server, "endless").choices[0].finish_reason == "length"
    options = {"model": "any", "input": "Hi", "extra_body": choose("endless"), "stream": stream}
    whole = server.openai.responses.create(**options)
    if stream:
        *_, last = whole
        assert last.type == "response.failed"
        whole = last.response
    assert (whole.status, whole.error.code) == ("failed", "context_length_exceeded")
    assert whole.output_text.startswith(" and on")
