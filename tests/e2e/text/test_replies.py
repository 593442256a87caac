"""The reply parser, against what transformers renders for each template."""

import json
import re

import pytest
from test_template import reference_text
from text_support import reference_template
from turn_support import (
    BOS,
    EOS,
    MINIMAX_M3,
    TOOLS,
    Reply,
    every_template,
    say,
    source,
    thinking_mode,
    tool_calls,
    without_nulls,
)

QUESTION = [say("user", "Is it warm?")]
ASKED = {"messages": QUESTION, "tools": TOOLS}
# Strings that look like other types, markup and layout inside a value, and characters of several bytes.
ARGUMENTS = {
    "area": {"km": 0.1, "tag": 'a "b" }'},
    "city": " Zürich 🌧\n<b>x</b>\n",
    "code": "1200",
    "days": [1, -2],
    "exact": True,
    "limit": None,
}
WEATHER, CLOCK = ("get_weather", ARGUMENTS), ("clock", {})
REPLIES = [
    Reply("It is <b>warm</b> 🌧.\n\n  Really."),
    Reply("Warm.", "Let me see: 1 < 2.\n\nYes."),
    Reply(calls=[WEATHER]),
    Reply(calls=[CLOCK]),
    Reply("I will look.", calls=[WEATHER]),
    Reply("", "Ask the tools.", [WEATHER, CLOCK]),
]
# The token with which a model ends a turn, where its template writes none.
UNWRITTEN_ENDS = {"GLM": ("<|user|>", "<|observation|>"), "glm": ("<|user|>", "<|observation|>")}
QWEN, QWEN_XML, HARMONY = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def spelling(name):
    """How the template takes arguments."""
    return (lambda arguments: json.dumps(arguments, ensure_ascii=False)) if name == "trl-deepseekv3" else dict


def rendered_reply(name, reply):
    """What follows the generation prompt when transformers renders the reply, or None if it renders none."""
    template = reference_template(source(name))
    thinks = {"enable_thinking": True} if reply.reasoning else {}
    variables = {"tools": TOOLS, "bos_token": BOS, "eos_token": EOS} | thinks | thinking_mode(name, thinks)
    prompt = reference_text(template, {"messages": QUESTION, "add_generation_prompt": True} | variables)
    message = say("assistant", reply.text)
    if reply.reasoning:
        message |= {"reasoning_content": reply.reasoning, "thinking": reply.reasoning}
    if reply.calls:
        message["tool_calls"] = tool_calls(reply.calls, spelling(name))
    whole = reference_text(template, {"messages": [*QUESTION, message]} | variables)
    if whole is None:
        return None
    # Earlier replies do not always start as the generation prompt does, in how they open or close thinking.
    opening = re.search(r"(<think>|</think>|<\|channel>thought|<channel\|>|\s)*\Z", prompt)
    assert whole.startswith(prompt[: opening.start()].rstrip())
    text = whole[len(prompt) :] if whole.startswith(prompt) else None
    if text is None:
        text = re.sub(r"\A(<think>|</think>|\s)*", "", whole[opening.start() :])
        text = "</think>" + text if opening[0].rstrip().endswith("<think>") else text
    ends = next((ends for key, ends in UNWRITTEN_ENDS.items() if key in name), ("", ""))
    return text + ends[bool(reply.calls)], thinks


@every_template
@pytest.mark.slow
def test_a_rendered_reply_parses_back(name, turns, lenient):
    calls_seen = 0
    for reply in REPLIES:
        text, thinks = rendered_reply(name, reply) or (None, None)
        if text is None:
            continue
        # Some templates leave parts out, and gpt-oss's turns the text before a call into reasoning.
        expected = Reply(
            reply.text if reply.text in text else "",
            reply.reasoning if reply.reasoning in text else "",
            [call for call in reply.calls if call[0] in text],
        )
        if name == MINIMAX_M3:
            expected.calls = without_nulls(expected.calls)
        if name == HARMONY and reply.calls and reply.text:
            expected.text, expected.reasoning = "", reply.text
        assert turns.parse(source(name), ASKED | thinks, text) == expected, text
        calls_seen += len(expected.calls)
    assert calls_seen >= 3 or "granite-3" in name


@pytest.mark.reference
@pytest.mark.parametrize(
    "name, text, expected",
    [
        # Forms that models write and their templates do not.
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}<|call|>",
            Reply("Wait.", "Hm.", [CLOCK]),
        ),
        (HARMONY, "No header.<|return|>", Reply("No header.")),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"arguments": {}, "name": "clock"}, '
            '{"name": "get_weather", "arguments": {"city": "A"}}]</s>',
            Reply(calls=[CLOCK, ("get_weather", {"city": "A"})]),
        ),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>a</think><response>b</response></s>", Reply("b", "a")),
        ("meta-llama-Llama-3.1-8B-Instruct", '<|python_tag|>{"name": "clock"}<|eom_id|>', Reply(calls=[CLOCK])),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "Ann"}<|eot_id|>', Reply('{"name": "Ann"}')),
        (QWEN, '<tool_call>{"name": "clock", "arguments": "{}"}<|im_end|>', Reply(calls=[CLOCK])),
        (
            QWEN_XML,
            "</think><tool_call><function=get_weather><parameter=city>a</parameter> b</parameter>"
            "<parameter=limit>3</parameter><parameter=extra>[1]</parameter></function></tool_call></s>",
            Reply(calls=[("get_weather", {"city": "a</parameter> b", "limit": 3, "extra": [1]})]),
        ),
        # Calls while thinking: one that ends it counts, and one in the middle only if nothing else is said.
        (QWEN_XML, "Hm.\n<tool_call>\n<function=clock>\n</function>\n</tool_call></s>", Reply("", "Hm.", [CLOCK])),
        (QWEN, f"<think>Hm.{CLOCK_CALL}\n</think>{CLOCK_CALL}</s>", Reply("", "Hm.", [CLOCK])),
        (QWEN, f"<think>{CLOCK_CALL} Yes.</think></s>", Reply("", f"{CLOCK_CALL} Yes.", [CLOCK])),
        (QWEN, f"<think>{CLOCK_CALL} No.</think>Noon.</s>", Reply("Noon.", f"{CLOCK_CALL} No.")),
        (HARMONY, "<|channel|>analysis to=functions.clock<|message|>{}<|call|>", Reply(calls=[CLOCK])),
        # What is no call is text, and hides no later call.
        (QWEN, f"Use <tool_call> so:\n{CLOCK_CALL}</s>", Reply("Use <tool_call> so:", calls=[CLOCK])),
        ("GLM-4.7-Flash", "</think>Write <tool_call> first</s>", Reply("Write <tool_call> first")),
        (HARMONY, " to=functions.clock<|channel|>commentary<|message|>{oops<|call|>", Reply("{oops")),
        (QWEN, "A </think> and <think> stay.</s>", Reply("A </think> and <think> stay.")),
    ],
)
def test_what_models_really_write(name, text, expected, turns):
    assert turns.parse(source(name), ASKED, text) == expected


GEMMA, GLM, DSML, MINIMAX, KIMI = (
    "google-gemma-4-31B-it",
    "GLM-4.7-Flash",
    "deepseek-ai-DeepSeek-V4",
    "MiniMax-M2",
    "Kimi-K2-Instruct",
)
OSLO = ("get_weather", {"city": "Oslo", "limit": 3})


@pytest.mark.reference
@pytest.mark.parametrize(
    "name, text",
    [
        # A parameter that is not closed.
        (
            QWEN_XML,
            "<tool_call><function=get_weather><parameter=city>\nOslo\n<parameter=limit>3</parameter></function>",
        ),
        (QWEN_XML, "<tool_call><function=get_weather><parameter=city>Oslo</parameter><parameter=limit>3\n</function>"),
        (
            GLM,
            "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo<arg_key>limit</arg_key><arg_value>3</arg_value></tool_call>",
        ),
        # A marker that is missing, or is that of the family's other version.
        (QWEN_XML, "<function=get_weather><parameter=city>Oslo</parameter><parameter=limit>3</parameter></function>"),
        (QWEN_XML, '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo", "limit": 3}}</tool_call>'),
        (QWEN, '{"name": "get_weather", "arguments": {"city": "Oslo", "limit": 3}}\n</tool_call>'),
        (
            MINIMAX,
            '<invoke name="get_weather"><parameter name="city">Oslo</parameter>'
            '<parameter name="limit">3</parameter></invoke>',
        ),
        (
            DSML,
            '<｜DSML｜function_calls><｜DSML｜invoke name="get_weather">'
            '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>'
            '<｜DSML｜parameter name="limit" string="false">3</｜DSML｜parameter>'
            "</｜DSML｜invoke></｜DSML｜function_calls>",
        ),
        (
            KIMI,
            "<|tool_call_begin|>functions.get_weather:0"
            '<|tool_call_argument_begin|>{"city": "Oslo", "limit": 3}<|tool_call_end|>',
        ),
        # Gemma's arguments with other quotes and signs.
        (GEMMA, '<|tool_call>call:get_weather{<|"|>city<|"|>:<|"|>Oslo<|"|>,"limit":3}<tool_call|>'),
        (GEMMA, "<|tool_call>call:get_weather{city='Oslo', limit=3}<tool_call|>"),
    ],
)
def test_a_call_with_one_reading_is_recovered(name, text, turns):
    request = ASKED | {"enable_thinking": False}
    text = "</think>" + text if name == MINIMAX else text
    assert turns.parse(source(name), request, text + EOS) == Reply(calls=[OSLO])


@pytest.mark.reference
@pytest.mark.parametrize("fence", ["```", "```xml", "~~~~"])
def test_a_call_inside_a_fence_is_text(fence, turns):
    shown = f"Like this:\n{fence}\n{CLOCK_CALL}\n{fence.removesuffix('xml')}"
    assert turns.parse(source(QWEN), ASKED, shown + EOS) == Reply(shown)
    assert Reply.of(turns.follow(source(QWEN), ASKED, shown.replace("clock", "other") + EOS)).calls == []
    assert turns.parse(source(QWEN), ASKED, f"{shown}\n{CLOCK_CALL}{EOS}") == Reply(shown, calls=[CLOCK])


@every_template
def test_integers_beyond_64_bits_keep_their_digits(name, turns, lenient):
    call = ("get_weather", {"city": "A", "days": [-(2**70) - 1], "limit": 2**64 + 1})
    text, _ = rendered_reply(name, Reply(calls=[call]))
    if "get_weather" not in text:
        pytest.skip("this template writes no calls")
    assert turns.parse(source(name), ASKED, text).calls == [call]
    history = [*QUESTION, say("assistant", "", tool_calls=tool_calls([call], json.dumps)), say("user", "So?")]
    assert str(2**64 + 1) in turns.prompt(source(name), ASKED | {"messages": history})


@every_template
@pytest.mark.slow
def test_a_call_that_is_cut_anywhere_loses_nothing(name, turns):
    request = ASKED | {"enable_thinking": False}
    prompt = turns.prompt(source(name), request)
    message = say("assistant", "", tool_calls=tool_calls([("get_weather", {"city": "Oslo"})]))
    later = turns.prompt(source(name), request | {"messages": [*QUESTION, message]})
    ids = turns.encode(later[len(prompt) :])
    jobs = [{"template": source(name), "request": request, "reply": ids[:cut]} for cut in range(len(ids))]
    replies = [
        (turns.decode(job["reply"]), Reply.of(answer)) for job, answer in zip(jobs, turns.run(jobs), strict=True)
    ]
    for text, reply in replies:
        assert reply.calls in ([], [("get_weather", {"city": "Oslo"})])
        assert ("Oslo" in text and not reply.calls) == ("Oslo" in reply.text)
    assert replies[-1][1] == Reply(calls=[("get_weather", {"city": "Oslo"})])


@pytest.mark.reference
@pytest.mark.parametrize(
    "call", ['{"name": "clock", "arguments": {]}', '{"name": "clock", "arguments": 3}', '{"arguments": {}}', "[" * 300]
)
def test_a_malformed_call_is_text(call, turns):
    text = f"So:\n<tool_call>\n{call}\n</tool_call>"
    assert turns.parse(source(QWEN), ASKED, text + EOS) == Reply(text)


@pytest.mark.reference
def test_an_enum_says_which_values_are_strings(turns):
    choice = {"enum": [1, "2"]}
    request = ASKED | {"tools": [{"name": "f", "parameters": {"properties": {"a": choice, "b": choice}}}]}
    text = "</think><tool_call><function=f><parameter=a>1</parameter><parameter=b>2</parameter></function></s>"
    assert turns.parse(source(QWEN_XML), request, text).calls == [("f", {"a": 1, "b": "2"})]


@pytest.mark.reference
@pytest.mark.parametrize(
    "schema, keyword", [({"maximum": 5, "type": "integer"}, "maximum"), ({"type": "null"}, "type")]
)
def test_a_call_that_breaks_its_schema_is_an_error(schema, keyword, turns):
    request = ASKED | {"tools": [{"name": "f", "parameters": {"properties": {"a": schema}}}]}
    text = "</think><tool_call><function=f><parameter=a>12</parameter></function></tool_call></s>"
    answer = turns.one(source(QWEN_XML), request, reply=turns.encode(text))
    assert f'"{keyword}" at /a' in answer["unfit"] and not Reply.of(answer).calls


@pytest.mark.reference
def test_calls_need_tools_and_may_be_limited_to_one(turns):
    assert turns.parse(source(QWEN), {"messages": QUESTION}, CLOCK_CALL + EOS) == Reply(CLOCK_CALL)
    assert turns.parse(source(QWEN), ASKED | {"parallel_tool_calls": False}, CLOCK_CALL * 2) == Reply(calls=[CLOCK])


@pytest.mark.reference
def test_text_cannot_pass_for_a_control_token(turns):
    spelled = [token for letter in "a<|end|>b<|return|>" for token in turns.encode(letter)]
    answer = turns.one(source(HARMONY), ASKED, reply=turns.encode("<|channel|>final<|message|>") + spelled)
    assert Reply.of(answer) == Reply("a<|end|>b<|return|>", end=None)


@pytest.mark.reference
@pytest.mark.parametrize(
    "stop, expected",
    [
        ("ré ST", Reply("one a", end="ré ST")),
        (["STOP now", "TO"], Reply("one aré S", end="TO")),
        (["nowhere", ""], Reply("one aré STOP now")),
    ],
)
def test_stop_strings(stop, expected, turns):
    text = "one aré STOP now" + EOS
    assert turns.parse(None, {"stop": stop}, text) == expected
    thought = turns.parse(source(QWEN), ASKED | {"stop": stop}, "<think>aré STOP</think>" + text)
    assert thought == Reply(expected.text, "aré STOP", end=expected.end)


@pytest.mark.reference
def test_text_is_not_held_back(turns):
    ids = turns.bytewise("a<b <tool_call> c")
    events = turns.one(source(QWEN), ASKED, reply=ids + turns.encode("d" + EOS))["events"]
    assert [text for _, text, _ in events] == ["a", "<b", " <", "tool_call> c", "d", ""]
