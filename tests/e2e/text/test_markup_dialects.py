"""What is peculiar to the dialects of Kimi K3, MiniMax-M3, Inkling, DeepSeek-V4.1, MiMo and GLM-5.3."""

import jsonschema
import pytest
from test_conversations import USER, check_exchange, thought, transformers_prompt
from test_replies import ASKED, CLOCK, QUESTION, WEATHER, rendered_reply
from turn_support import (
    EOS,
    INKLING,
    KIMI_K3,
    MINIMAX_M3,
    NEMOTRON,
    TOOLS,
    Reply,
    Turns,
    formatted,
    say,
    source,
    tool_calls,
)

NAMESPACE = "]<]minimax[>["
CITY = ("get_weather", {"city": "Oslo"})


def kimi(text):
    """Write (tag) and (/tag) as Kimi K3 does."""
    return text.replace("(/", "<|close|>").replace("(", "<|open|>").replace(")", "<|sep|>")


def minimax_call(arguments, name="f"):
    return f'<tool_call>\n<invoke name="{name}">{arguments}</invoke>\n</tool_call>'.replace("<", NAMESPACE + "<")


def with_argument(schema):
    parameters = {"type": "object", "properties": {"a": schema}, "$defs": {"list": {"type": "array"}}}
    return {"messages": QUESTION, "tools": [{"name": "f", "parameters": parameters}]}


@pytest.mark.reference
@pytest.mark.parametrize("name", [KIMI_K3, MINIMAX_M3, INKLING, NEMOTRON])
@pytest.mark.parametrize("thinking", [True, False])
def test_a_tool_loop_is_the_templates_own_to_the_byte(name, thinking, turns, lenient):
    first = thought("I will look.", "Ask." * thinking, tool_calls=tool_calls([WEATHER, CLOCK]))
    second = thought("", "Again." * thinking, tool_calls=tool_calls([CITY]))
    results = [say("tool", "Warm", tool_call_id="id0"), say("tool", "Noon", tool_call_id="id1")]
    second["tool_calls"][0]["id"] = "id2"
    messages = [USER, first, *results, second, say("tool", "Cold", tool_call_id="id2")]
    variables = {} if thinking or name != INKLING else {"reasoning_effort": "none"}
    expected = transformers_prompt(
        name, messages, tools=TOOLS, enable_thinking=thinking, thinking=thinking, **variables
    )
    ours = turns.prompt(source(name), {"messages": messages, "tools": TOOLS, "enable_thinking": thinking})
    if name == NEMOTRON and not thinking:  # Its template breaks the line before a call only once it is past.
        expected = expected.replace("</think>\n<tool_call>", "</think><tool_call>")
    assert ours == expected


@pytest.mark.reference
@pytest.mark.parametrize("name", [KIMI_K3, MINIMAX_M3, INKLING])
@pytest.mark.parametrize("reasoning", ["", "Hm."])
def test_a_constraint_lets_the_model_write_as_its_template_does(name, reasoning, turns):
    answers = [
        (formatted({"type": "array"}), Reply("[1, 2]", reasoning)),
        ({"grammar": 'root ::= "yes" | "no"', "tool_choice": "none"}, Reply("no", reasoning)),
        ({"tool_choice": "required"}, Reply("", reasoning, [CITY, CLOCK])),
        (formatted({"type": "array"}), Reply("", reasoning, [CITY])),
        ({}, Reply("Wait.", reasoning, [CITY, CLOCK])),
    ]
    for more, reply in answers:
        text, thinks = rendered_reply(name, reply)
        answer = turns.follow(source(name), ASKED | thinks | more, text)
        assert turns.decode(answer["reply"]) == text.rstrip() and Reply.of(answer) == reply


@pytest.mark.reference
@pytest.mark.parametrize(
    "name, more, expected",
    [
        (KIMI_K3, {"reasoning_effort": "low"}, "`thinking_effort=low`"),
        (KIMI_K3, {"reasoning_effort": "medium"}, "`thinking_effort=high`"),
        (KIMI_K3, {"reasoning_effort": "xhigh"}, "`thinking_effort=max`"),
        (MINIMAX_M3, {}, "mode: adaptive"),
        (MINIMAX_M3, {"reasoning_effort": "none"}, "mode: disabled"),
        (INKLING, {"enable_thinking": False}, "level: 0<"),
        (INKLING, {"reasoning_effort": "max"}, "level: 0.99<"),
    ],
)
def test_efforts(name, more, expected, turns):
    assert expected in turns.prompt(source(name), {"messages": [USER]} | more)


@pytest.mark.reference
@pytest.mark.parametrize(
    "name, text, expected",
    [
        (KIMI_K3, kimi("Hm.(response)Yes.(/message)"), Reply("Yes.", "Hm.")),
        (KIMI_K3, kimi('Hm.(/think)(tools)(call tool="clock" index="1")(/call)(/tools)'), Reply("", "Hm.", [CLOCK])),
        (
            KIMI_K3,
            kimi('(/think)(response)(/response)(tools)(call tool="get_weather" index="1")(json type="object")')
            + kimi('{"city": "Oslo"}(/json)(/call)(/tools)(/message)'),
            Reply(calls=[CITY]),
        ),
        (
            INKLING,
            '<|message_model|><|content_invoke_tool_json|>{"name": "clock", "args": {}}<|end_message|>',
            Reply(calls=[CLOCK]),
        ),
        (
            INKLING,
            '<|message_model|><|content_text|>{"name":"clock","args":{}}<|end_message|>',
            Reply('{"name":"clock","args":{}}'),
        ),
        (MINIMAX_M3, minimax_call("<city>Oslo", "get_weather"), Reply(calls=[CITY])),
        (MINIMAX_M3, minimax_call("\n<city>Oslo</city>\n", "get_weather"), Reply(calls=[CITY])),
    ],
)
def test_forms_that_the_templates_do_not_write(name, text, expected, turns):
    assert turns.parse(source(name), ASKED, text + EOS) == expected


@pytest.mark.reference
@pytest.mark.parametrize(
    "name, said, closed",
    [
        (KIMI_K3, "Hm", kimi("Hm(/think)(response)(/response)(/message)<|end_of_msg|>")),
        (KIMI_K3, kimi("(/think)(response)Ye"), kimi("(response)Ye(/response)(/message)<|end_of_msg|>")),
        (KIMI_K3, kimi("(/think)(response)Yes(/response)(/message)"), kimi("Yes(/response)(/message)<|end_of_msg|>")),
        (INKLING, "<|message_model|><|content_text|>Ye", "Ye<|end_message|><|content_model_end_sampling|>"),
    ],
)
def test_generated_tokens_are_closed_once(name, said, closed, turns):
    messages = [USER, say("assistant", "", tokens=turns.encode(said)), USER]
    assert closed in turns.prompt(source(name), {"messages": messages})


@pytest.fixture(scope="module", params=["control token", "plain text"])
def minimax_turns(request, tmp_path_factory):
    """A vocabulary in which the mark before each tag is a control token, or one in which it is not."""
    text = source(MINIMAX_M3)
    sources = [text if request.param == "control token" else text.replace(NAMESPACE, "")]
    return Turns(tmp_path_factory.mktemp("vocabulary"), sources)


NUMBERS = {"type": "array", "items": {"type": "number"}}
TEXTS = {"type": "array", "items": {"type": "string"}}
ENTRY = {"type": "object", "properties": {"id": {"type": "integer"}, "item": {"type": "string", "maxLength": 9}}}


@pytest.mark.reference
def test_the_schema_gives_nested_elements_their_types(minimax_turns):
    cases = [
        (NUMBERS, [1, 2.5]),
        (TEXTS, ["1", "true", "", " a\n<b>c</b>\n", "[1]"]),
        (TEXTS, []),
        ({"$ref": "#/$defs/list"}, []),
        (ENTRY, {}),
        (ENTRY, {"item": "12"}),
        ({"type": "array", "items": ENTRY}, [{"id": 1, "item": "2"}, {"item": "a"}]),
        ({"type": "array", "items": NUMBERS}, [[1], [], [2, 3]]),
        ({"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}]}, ["1", 1]),
        ({"anyOf": [TEXTS, {"type": "null"}]}, ["7"]),
        ({"anyOf": [NUMBERS, ENTRY]}, {"item": "milk"}),
        ({"anyOf": [NUMBERS, ENTRY]}, [1]),
        ({"oneOf": [{"type": "integer"}, ENTRY]}, {"id": 10}),
        ({"type": "object", "additionalProperties": {"type": "string"}}, {"a b": "1", "c": "null"}),
        ({}, {"item": "milk", "count": 2, "tags": [True, "x"]}),
        ({"enum": ["1", "b"]}, "1"),
        ({"type": "string", "pattern": "^[0-9]+$"}, "42"),
    ]
    for schema, value in cases:
        reply = Reply(calls=[("f", {"a": value})])
        text, _ = rendered_reply(MINIMAX_M3, reply)
        assert minimax_turns.parse(source(MINIMAX_M3), with_argument(schema), text) == reply
        for choice in "auto", "required":
            answer = minimax_turns.follow(source(MINIMAX_M3), with_argument(schema) | {"tool_choice": choice}, text)
            assert Reply.of(answer) == reply, (schema, choice)


@pytest.mark.reference
def test_random_elements_fit_their_schema(minimax_turns):
    request = with_argument({"type": "array", "items": {"anyOf": [ENTRY, NUMBERS]}, "minItems": 2, "maxItems": 3})
    request["tools"][0]["parameters"]["required"] = ["a"]
    request |= {"tool_choice": "required", "enable_thinking": False, "parallel_tool_calls": False}
    phrases = [f"{NAMESPACE}<{tag}>" for tag in ("a", "item", "/item", "/a")]
    answers = minimax_turns.sample(source(MINIMAX_M3), request, 12, 900, phrases)
    assert not any("unfit" in answer for answer in answers)
    arguments = [arguments for reply in map(Reply.of, answers) for _, arguments in reply.calls]
    assert len(arguments) >= 3
    for given in arguments:
        jsonschema.validate(given, request["tools"][0]["parameters"])


@pytest.mark.reference
def test_elements_that_nest_without_end_stay_text(turns):
    text = minimax_call("<a>" * 500 + "</a>" * 500)
    reply = Reply.of(turns.one(source(MINIMAX_M3), with_argument({}), reply=turns.encode(text + EOS)))
    assert reply == Reply(text)


@pytest.mark.parametrize("control", [["｜DSML｜"], []])
def test_deepseek_v41_has_a_template_built_in(control, tmp_path):
    turns = Turns(tmp_path, ["<｜User｜><｜Assistant｜><｜System｜><｜end▁of▁sentence｜>"], control)
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v41"}')
    for thinking in True, False:
        check_exchange(turns, None, thinking)
    assert turns.prompt(None, {"messages": [USER]}) == "<s><｜User｜>Hello<｜Assistant｜></think>"
    messages = [say("system", "S"), USER, say("assistant", "A"), say("system", "T"), USER]
    assert turns.prompt(None, {"messages": messages, "reasoning_effort": "max"}) == (
        "<s><｜System｜>Reasoning Effort: 100 (out of 100)\n\nS<｜User｜>Hello<｜Assistant｜><think></think>A"
        "<｜end▁of▁sentence｜><｜System｜>T<｜User｜>Hello<｜Assistant｜><think>"
    )
    call = (
        '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="get_weather">\n<｜DSML｜ parameter name="city" string="true">Oslo'
        "</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>"
    )
    for choice in "auto", "required":
        answer = turns.follow(None, ASKED | {"tool_choice": choice}, call + EOS)
        assert turns.decode(answer["reply"]) == call + EOS and Reply.of(answer) == Reply(calls=[CITY])
    as_v4 = call.replace("｜ calls", "｜tool_calls").replace("｜ ", "｜")
    assert turns.parse(None, ASKED, as_v4 + EOS) == Reply(calls=[CITY])


MESSAGES = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize(
    "clue, gap", [("<tool_call> <parameter=example_parameter_1>value_1", "\n"), ("<tool_call><function=", "")]
)
def test_mimo_keeps_the_line_breaks_around_a_value(clue, gap, turns):
    template = f"{{# {clue} #}}{MESSAGES}"
    tags = [
        "<tool_call>",
        "<function=get_weather>",
        "<parameter=city>\nOslo\n</parameter>",
        "</function>",
        "</tool_call>",
    ]
    call = gap.join(tags)
    expected = Reply(calls=[("get_weather", {"city": "\nOslo\n"})] * 2)
    for choice in "auto", "required":
        assert Reply.of(turns.follow(template, ASKED | {"tool_choice": choice}, call * 2 + EOS)) == expected


def test_glm_gets_a_low_effort_only_where_its_template_has_one(turns):
    for levels, expected in (["low", "high"], "low"), (["high"], "high"):
        effort = f"{{{{ reasoning_effort if reasoning_effort in {levels} else 'max' }}}}"
        template = "{# </arg_key><arg_value> #}" + MESSAGES + effort
        assert turns.prompt(template, {"messages": [USER], "reasoning_effort": "low"}).endswith(expected)
