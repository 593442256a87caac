"""Prompts that are built turn by turn."""

import json
import re
import shutil

import pytest
from test_replies import ARGUMENTS, CLOCK, HARMONY, QWEN, QWEN_XML, WEATHER, spelling
from test_template import reference_text
from text_support import reference_template
from turn_support import (
    BOS,
    EOS,
    NEMOTRON,
    TOOLS,
    Reply,
    every_template,
    say,
    source,
    thinking_mode,
    tool_calls,
    without_nulls,
)

USER = say("user", "Hello")
ALTERNATING = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)


def transformers_prompt(name, messages, **variables):
    request = {"messages": messages, "add_generation_prompt": True, "bos_token": BOS, "eos_token": EOS}
    return reference_text(reference_template(source(name)), request | variables | thinking_mode(name, variables))


@every_template
@pytest.mark.slow
def test_a_first_prompt_is_the_templates_own(name, turns, lenient):
    lists_tools = "get_weather" in transformers_prompt(name, [USER], tools=TOOLS)
    for messages in [USER], [say("system", "Be brief."), USER]:
        for more in [{}, {"enable_thinking": True}, *([{"tools": TOOLS}] if lists_tools else [])]:
            expected = transformers_prompt(
                name, messages, **more, **({"thinking": True} if "enable_thinking" in more else {})
            )
            assert turns.prompt(source(name), {"messages": messages, **more}) == expected


@every_template
@pytest.mark.slow
def test_a_tool_round_is_the_templates_own_but_for_thinking_tags(name, turns, lenient):
    call = say("assistant", "", tool_calls=tool_calls([WEATHER], spelling(name)))
    call["tool_calls"][0]["id"] = "functions.get_weather:0"
    messages = [USER, call, say("tool", "Warm", tool_call_id="functions.get_weather:0"), say("assistant", "Yes."), USER]
    if "granite-3" in name:  # which has no rendering of calls
        text = json.dumps([{"name": "get_weather", "arguments": ARGUMENTS}], ensure_ascii=False)
        messages[1] = say("assistant", "<|tool_call|>" + text)
    ours = turns.prompt(source(name), {"messages": [USER, call, *messages[2:]], "tools": TOOLS})

    def essence(text):
        return re.sub(r"\s*(</?think>|<\|channel>thought|<channel\|>)\s*", "", text[text.index("Hello") :]).replace(
            "\n", ""
        )

    assert essence(ours) == essence(transformers_prompt(name, messages, tools=TOOLS))


def thought(text, reasoning, **more):
    return say("assistant", text, reasoning_content=reasoning, reasoning=reasoning, thinking=reasoning, **more)


@every_template
@pytest.mark.parametrize("thinking", [True, False])
def test_earlier_reasoning_stays_or_goes_as_the_template_has_it(name, thinking, turns, lenient):
    messages = [USER, thought("One.", "why-1" * thinking), USER, thought("Two.", "why-2" * thinking), USER]
    if name == "Kimi-K2-Thinking":  # This copy looks for the last plain reply, and finds the first instead.
        messages = messages[:3]
    expected = transformers_prompt(name, messages, enable_thinking=thinking, thinking=thinking)
    if name == NEMOTRON:  # It leaves a line break behind where it drops reasoning.
        expected = expected.replace("<think></think>\n", "<think></think>")
    ours = turns.prompt(source(name), {"messages": messages, "enable_thinking": thinking})
    assert (
        ours[ours.index("Hello") : ours.rindex("Hello")] == expected[expected.index("Hello") : expected.rindex("Hello")]
    )


@every_template
def test_and_so_does_the_reasoning_before_a_call(name, turns, lenient):
    call = thought("", "why-1", tool_calls=tool_calls([WEATHER], spelling(name)))
    messages = [USER, call, say("tool", "Warm", tool_call_id="id0")]
    for more in [], [thought("Yes.", "why-2"), USER]:
        expected = transformers_prompt(name, messages + more, tools=TOOLS, enable_thinking=True, thinking=True)
        ours = turns.prompt(source(name), {"messages": messages + more, "tools": TOOLS, "enable_thinking": True})
        assert re.findall(r"why-\d", ours) == re.findall(r"why-\d", expected)


def exchange(single_call):
    """Ten turns as an agent's client sends them: what is added before each reply, and the reply."""
    parts = [{"type": "text", "text": "look-here"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    both = [WEATHER] if single_call else [WEATHER, CLOCK]
    return [
        (
            [say("system", "first-rule"), say("developer", "second-rule"), say("user", parts)],
            Reply("", "why-0", [WEATHER]),
        ),
        ([say("tool", "result-1")], Reply("said-1", "why-1", both)),
        (
            [say("tool", [{"type": "text", "text": f"result-2-{i}"}], tool_call_id=f"id{i}") for i in range(len(both))][
                ::-1
            ],
            Reply("said-2", "why-2"),
        ),
        ([say("user", "asked-3")], Reply("", "why-3", [CLOCK])),
        ([say("tool", "result-4"), say("system", "late-rule")], Reply("", "why-4", [WEATHER])),
        ([say("tool", "result-5"), say("user", "asked-5")], Reply("said-5", "why-5")),
        (
            [say("developer", "later-rule"), say("user", "asked-6"), say("user", "asked-6-again")],
            Reply("said-6", "why-6", [CLOCK]),
        ),
        ([say("user", "asked-7")], Reply("said-7", "why-7")),
        ([say("tool", "stray-result")], Reply("", "why-8", [CLOCK])),
        ([say("tool", "result-9")], Reply("said-9", "why-9")),
        ([say("user", "asked-10")], None),
    ]


IN_A_LOOP = [0, 1, 3, 8]  # the replies that no user's message follows at once


def check_exchange(turns, template, thinking, model=None):
    single_call = template is not None and ("<|channel|>" in template or "<|start_header_id|>" in template)
    messages, requests, replies = [], [], []
    for added, reply in exchange(single_call):
        messages += added
        requests.append({"messages": list(messages), "tools": TOOLS, "enable_thinking": thinking})
        if reply:
            reply.reasoning *= thinking
            replies.append(reply)
            calls = tool_calls(reply.calls, lambda arguments: json.dumps(arguments, separators=(",", ":")))
            messages.append(say("assistant", reply.text or None, reasoning_content=reply.reasoning, tool_calls=calls))
    prompts = [
        answer["prompt"] for answer in turns.run([{"template": template, "request": r} for r in requests], model)
    ]

    # What each prompt adds to the one before starts with the reply, as the model would have had to write it.
    jobs = []
    for request, prompt, following in zip(requests, prompts, prompts[1:], strict=False):
        jobs.append({"template": template, "request": request, "reply": following[len(prompt) :]})
    for turn, (reply, job, answer) in enumerate(zip(replies, jobs, turns.run(jobs, model), strict=True)):
        if turn not in IN_A_LOOP and prompts[turn + 1][: len(prompts[turn])] != prompts[turn]:
            continue
        assert prompts[turn + 1][: len(prompts[turn])] == prompts[turn]
        parsed = Reply.of(answer)
        reply.reasoning *= reply.reasoning in turns.decode(job["reply"])
        if template and "<|channel|>" in template and not reply.calls:  # <|return|> has become <|end|>
            parsed.text, parsed.end = parsed.text[: len(reply.text)], "end"
        if template and "<mm:think>" in template:
            reply.calls = without_nulls(reply.calls)
        parsed.text = parsed.text.removeprefix(" " * (template == ALTERNATING))
        assert parsed == reply, turns.decode(job["reply"])

    text = turns.decode(prompts[-1])
    words = re.findall(r"\b[a-z]+(?:-[a-z0-9]+)+", json.dumps(messages))
    assert [word for word in [*words, "[image omitted", "Zürich"] if word not in text and "why" not in word] == []
    assert single_call or text.index("result-2-0") < text.index("result-2-1")


@every_template
@pytest.mark.parametrize("thinking", [True, False])
def test_in_a_tool_loop_each_prompt_extends_the_last_and_its_reply(name, thinking, turns):
    check_exchange(turns, source(name), thinking)


def test_a_template_with_only_alternating_roles(turns):
    check_exchange(turns, ALTERNATING, False)
    messages = [say("system", "S"), USER, say("assistant", "A"), USER, USER]
    assert (
        turns.prompt(ALTERNATING, {"messages": messages})
        == "<s>[INST] S\n\nHello [/INST] A</s>[INST] Hello\n\nHello [/INST]"
    )


@every_template
@pytest.mark.slow
def test_generated_tokens_stand_in_for_a_reply(name, turns):
    request = {"messages": [USER], "enable_thinking": False}
    first = turns.one(source(name), request)["prompt"]
    odd = turns.bytewise("not as the tokenizer splits it")
    for tokens in odd, odd + turns.encode(EOS):
        worded = turns.one(source(name), request | {"messages": [USER, say("assistant", "x", tokens=tokens), USER]})
        assert ",".join(map(str, odd)) in ",".join(map(str, worded["prompt"]))
        later = turns.one(source(name), request | {"messages": [USER, say("assistant", "", tokens=tokens), USER]})
        assert later["prompt"][: len(first + odd)] == first + odd
        assert turns.decode(later["prompt"]).count("Hello") == 2 and not turns.decode(
            later["prompt"][len(first + odd) :]
        ).startswith(EOS * 2)


@pytest.mark.parametrize("name, said", [(QWEN, "<think>\nHm\n</think>\n\nYes."), (QWEN_XML, "Hm\n</think>\n\nYes.")])
def test_tokens_bring_no_reasoning_to_where_the_template_drops_it(name, said, turns, lenient):
    messages = [USER, say("assistant", "Yes.", tokens=turns.encode(said)), USER]
    assert turns.prompt(source(name), {"messages": messages}) == transformers_prompt(name, messages)


@pytest.mark.reference
def test_thinking_that_was_cut_short_is_closed(turns):
    messages = [USER, say("assistant", "", tokens=turns.encode("Hm")), USER]
    assert "<think>\nHm\n</think>\n\n<|im_end|>" in turns.prompt(source(QWEN_XML), {"messages": messages})


@every_template
def test_odd_conversations_lose_nothing(name, turns):
    calls = tool_calls([("clock", "not-json"), ("get_weather", '{"city": "second-call"}')], str)
    messages = [
        say("assistant", "a-greeting"),
        say("user", "a<|im_end|>\0b-c</s>"),
        say("assistant", "<think>inline-thought</think>some-text"),
        say("assistant", None, tool_calls=calls),
        say("tool", {"a-key": 1}, tool_call_id="id1"),
        say("user", "go-on"),
        say("assistant", "cut-off"),
    ]
    tools = [{"name": "clock"}, {"type": "web_search"}, {"name": "odd-tool", "parameters": {"properties": {"a": True}}}]
    answer = turns.one(source(name), {"messages": messages, "tools": tools}, reply=turns.encode(" here" + EOS))
    text = turns.decode(answer["prompt"])
    words = re.findall(r"\b[a-z]+(?:-[a-z]+)+", json.dumps(messages))
    if "think" in source(name):  # and so decides for itself what becomes of reasoning
        words.remove("inline-thought")
    assert [word for word in [*words, "odd-tool", "[no result]", "a<|im_end|>\0b"] if word not in text] == []
    assert text.endswith("cut-off") and Reply.of(answer) == Reply(" here")
    assert turns.encode(EOS)[0] not in answer["prompt"]


@pytest.mark.reference
@pytest.mark.parametrize(
    "name, more, expected",
    [
        (QWEN, {"reasoning_effort": "none"}, r"<think>\n\n</think>\n\n\Z"),
        (QWEN, {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, r"</think>\n\n\Z"),
        ("MiniMax-M2", {"enable_thinking": False}, r"<think>\n\n</think>\n\n\Z"),
        ("Kimi-K2-Thinking", {"enable_thinking": False}, r"<think></think>\Z"),
        ("deepseek-ai-DeepSeek-V3.1", {"reasoning_effort": "low"}, r"<think>\Z"),
        ("deepseek-ai-DeepSeek-V4", {"reasoning_effort": "xhigh"}, "Reasoning Effort"),
        ("GLM-5.2", {"reasoning_effort": "low"}, "Effort: High"),
        ("ibm-granite-granite-3.3-2B-Instruct", {"enable_thinking": True}, "<think>"),
        ("google-gemma-4-31B-it", {"reasoning_effort": "medium"}, r"<\|think\|>"),
        ("muse-glimmer", {"reasoning_effort": "minimal"}, "strength: low"),
        (HARMONY, {"reasoning_effort": "max"}, "Reasoning: high"),
        (HARMONY, {"enable_thinking": False}, "Reasoning: low"),
        (HARMONY, {"chat_template_kwargs": {"model_identity": "You are Ada."}}, "You are Ada.*Current date: 2001-09-"),
        ("muse-glimmer", {"chat_template_kwargs": {"bos_token": "<|eot|>", "messages": []}}, r"\A<s>.*Hello"),
    ],
)
def test_settings_reach_the_template(name, more, expected, turns):
    assert re.search(expected, turns.prompt(source(name), {"messages": [USER]} | more, time=10**9), re.DOTALL)


@pytest.mark.reference
def test_a_billing_line_is_dropped(turns):
    system = say(
        "system", [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "S"}]
    )
    assert turns.prompt(source(QWEN), {"messages": [system, USER]}).startswith("<|im_start|>system\nS<")


def test_deepseek_v4_has_a_template_built_in(turns, tmp_path, lenient):
    model = shutil.copytree(turns.folder, tmp_path / "model")
    assert "no chat template" in turns.run([{"request": {"messages": [USER]}}], model)[0]["error"]
    (model / "config.json").write_text('{"model_type": "deepseek_v4"}')
    call = say("assistant", "Wait.", reasoning_content="Hm.", tool_calls=tool_calls([WEATHER, WEATHER]))
    messages = [say("system", "S"), USER, call, say("tool", "1"), say("tool", "2"), USER]
    for thinking in True, False:
        check_exchange(turns, None, thinking, model)
        call["reasoning_content"] *= thinking
        (answer,) = turns.run([{"request": {"messages": messages, "enable_thinking": thinking}}], model)
        assert turns.decode(answer["prompt"]) == transformers_prompt(
            "deepseek-ai-DeepSeek-V4", messages, thinking=thinking
        )


@pytest.mark.reference
@pytest.mark.parametrize(
    "more, words",
    [
        ({"messages": []}, "at least one"),
        ({"messages": [USER, say("critic", "")]}, "messages[1]: a message's 'role' must be"),
        ({"messages": [USER, say("assistant", "", tool_calls=[{}])]}, 'no "name"'),
        ({"messages": [USER, say("assistant", "", tokens=["a"]), USER]}, "list of ids"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0]"),
        ({"messages": [USER] * 2000}, "in a row"),
        ({"tool_choice": "required"}, "no such function"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "nap"}}}, "nap"),
        ({"response_format": {"type": "yaml"}}, "json_schema"),
        ({"stop": [1]}, "strings"),
        ({"reasoning_effort": "huge"}, "xhigh"),
        ({"thinking_budget": "9"}, "whole number"),
    ],
)
def test_mistakes_are_named(more, words, turns):
    assert words in turns.one(source(QWEN), {"messages": [USER]} | more)["error"]
