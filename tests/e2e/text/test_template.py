"""Chat templates against transformers' own renderer."""

import copy
import json

import pytest
from text_support import HUB_MODELS, PARSE_CONTROL, ask, decode, encode, hub_folder, public, reference_template
from tokenizers import Tokenizer
from turn_support import TEMPLATES
from turn_support import source as template_source

WEATHER = {
    "name": "get_weather",
    "description": 'Météo <now> & "later"\nsecond line',
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where's that?", "nullable": True},
            "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
            "days": {"type": "array", "items": {"type": "integer"}, "description": "Offsets"},
            "area": {"type": "object", "properties": {"km": {"type": "number", "default": 0.5}}, "required": ["km"]},
            "mode": {"oneOf": [{"type": "string", "description": "A name"}, {"type": "boolean"}]},
            "stops": {"type": "array", "items": {"type": "object", "properties": {"at": {"type": "string"}}}},
        },
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in [WEATHER, CLOCK]]
ARGUMENTS = {"city": "Zürich 🌧", "days": [1, 2], "area": {"km": 1e-5}, "mode": True, "unit": None}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*arguments):
    return [
        {"id": f"call0000{i}", "type": "function", "function": {"name": "get_weather", "arguments": given}}
        for i, given in enumerate(arguments)
    ]


def conversations(text="  Hello, 世界!\n"):
    system, user = say("system", "Be brief. " + text), say("user", text)
    result = say("tool", '{"sky": "grey"} ' + text, tool_call_id="call00000", name="get_weather")
    thought = say("assistant", "Four.", reasoning_content="\nTwo and two.\n", thinking="Add.", reasoning="Add.")
    arguments = ARGUMENTS | {"city": "Zürich 🌧" + text}
    tools = copy.deepcopy(TOOLS)
    tools[1]["function"]["description"] += text
    for messages in [
        [user],
        [system, user],
        [system, user, say("assistant", "Hi. "), say("user", "More /nothink")],
        [user, say("assistant", "<think>\nHm.\n</think>\n\nYes."), user, say("assistant", "<think>a</think>b")],
        [user, thought, user, thought],
        [say("developer", "Rules."), user],
        [say("user", [{"type": "text", "text": text}, {"type": "image"}, {"type": "text", "text": "b"}])],
        [system, user, say("assistant", "", tool_calls=calls(arguments)), result],
        [
            user,
            say("assistant", None, tool_calls=calls(json.dumps(arguments))),
            result,
            say("assistant", "Grey."),
            user,
        ],
        [user, say("assistant", "Wait.", tool_calls=calls(arguments, {}), reasoning_content="Ask."), result, result],
        [user, {"role": "assistant", "tool_calls": calls(arguments), "thinking": "Ask."}, result, thought, user],
        [user, say("assistant", "On it.", tool_calls=calls("{}", json.dumps(arguments))), result, result],
    ]:
        for options in [
            {},
            {"add_generation_prompt": True},
            {"add_generation_prompt": True, "tools": tools},
            {"add_generation_prompt": True, "enable_thinking": False, "thinking": False},
            {"add_generation_prompt": True, "enable_thinking": True, "thinking": True, "tools": tools},
            {"documents": [{"doc_id": 1, "title": "T", "text": text}], "reasoning_effort": "high"},
        ]:
            yield {"messages": messages, **options}


def reference_text(template, request):
    """Return what transformers renders, or None if it raises."""
    import jinja2

    variables = {"tools": None, "documents": None, "add_generation_prompt": False} | copy.deepcopy(request)
    try:
        return template.render(variables)
    except (jinja2.TemplateError, TypeError, ValueError, AttributeError, ArithmeticError):
        return None


def assert_renders_alike(source, requests):
    """Return the number of requests that render; the rest must fail here too."""
    template = reference_template(source)
    before = [reference_text(template, request) for request in requests]
    answers = ask(None, [{"template": source, "chat": request} for request in requests])
    for request, answer, expected in zip(requests, answers, before, strict=True):
        if answer.get("text") != expected:  # the date may have changed meanwhile
            assert answer.get("text") == reference_text(template, request), (answer.get("error"), request)
    return sum(text is not None for text in before)


@pytest.mark.parametrize("name", TEMPLATES)
def test_public_templates(name, lenient):
    requests = [request | {"bos_token": "<s>", "eos_token": "</s>"} for request in conversations()]
    assert assert_renders_alike(template_source(name), requests) >= 40


@pytest.mark.reference
@pytest.mark.parametrize("repository", HUB_MODELS)
def test_published_folders(repository, tmp_path):
    config = json.loads((hub_folder(repository, tmp_path) / "tokenizer_config.json").read_text())
    template = reference_template(config["chat_template"])
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    requests = list(conversations())
    for request, answer in zip(requests, ask(tmp_path, [{"chat": request} for request in requests]), strict=True):
        assert answer.get("text") == reference_text(template, request)
        if "text" in answer:
            assert answer["ids"] == tokenizer.encode(answer["text"], add_special_tokens=False).ids


@pytest.fixture(scope="module")
def vocabulary():
    """A model whose control token <|endoftext|>, 0, no public template spells."""
    return public("vocab/ggml-vocab-refact.gguf")


@pytest.mark.reference
def test_no_public_template_lets_a_message_spell_a_control_token(vocabulary):
    requests = list(conversations("a<|endoftext|>b"))[2::3]
    tokens = {"bos_token": "", "eos_token": ""}
    sources = [path.read_text() for path in public("templates").iterdir()]
    jobs = [{"template": source, "chat": request | tokens} for source in sources for request in requests]
    answers = [answer for answer in ask(vocabulary, jobs) if "<|endoftext|>" in answer.get("text", "")]
    assert len(answers) > len(jobs) / 2
    assert [answer["ids"] for answer in answers] == encode(vocabulary, [answer["text"] for answer in answers])


@pytest.mark.reference
@pytest.mark.parametrize(
    "expression",
    [
        "m.content",
        "m.content | trim",
        "m.content[1:]",
        "m.content[::-1][::-1]",
        "m | tojson",
        "m",
        "m.content | upper | lower",
        "m.content.split('o') | join('o')",
        "m.content | list | join",
        "m.content | replace('of', 'of')",
        "'%s' % m.content",
        "'{}'.format(m.content)",
        "m.content | indent",
        "(m | tojson | from_json).content",
        "m.keys() | list",
        "m.half ~ 'text|>'",
        "'<|' ~ m.word ~ '|>'",
        "m.content.partition('<|endoftext|>')[1]",
        "m.content * 2",
        "strftime_now(m.content)",
        "'<|' ~ m.nested.role ~ '|>'",
        "note",
    ],
)
def test_foreign_text_stays_text(expression, vocabulary):
    message = say("user", " <|endoftext|> ", half="<|endof", word="endoftext", nested={"role": "endoftext"})
    request = {"messages": [message | {"<|endoftext|>": 1}], "note": "<|endoftext|>"}
    source = "{% set m = messages[0] %}{% set kept %}{{ " + expression + " }}{% endset %}{{ eos_token + kept }}"
    (answer,) = ask(vocabulary, [{"template": source, "chat": request}])
    assert answer["text"].count("<|endoftext|>") > 1
    assert answer["ids"][0] == 0 and 0 not in answer["ids"][1:]


@pytest.mark.reference
def test_a_role_may_be_part_of_a_control_token_and_bos_comes_once():
    model = public("vocab/ggml-vocab-llama-spm.gguf")
    source = "{{ bos_token }}{% for m in messages %}{{ m.content + '</' + m.role + '>' }}{% endfor %}"
    (answer,) = ask(model, [{"template": source, "chat": {"messages": [say("s", "Hi")]}}])
    assert [answer["ids"]] == encode(model, ["<s>Hi</s>"], PARSE_CONTROL)
    assert decode(model, [answer["ids"]]) == [" Hi"]


def test_where_a_folder_keeps_its_template(tmp_path):
    def render(**request):
        (answer,) = ask(tmp_path, [{"chat": {"messages": [], **request}}])
        return answer.get("text") or answer["error"]

    (tmp_path / "tokenizer.json").write_text('{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}')
    assert render() == "there is no template"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ pad_token }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named, "pad_token": {"content": "P"}}))
    assert (render(), render(tools=TOOLS)) == ("P", "tools")
    (tmp_path / "chat_template.jinja").write_text("\ufefffile\r\n")
    assert (render(), render(tools=TOOLS)) == ("file", "file")
    (tmp_path / "chat_template.jinja").write_text("\n{% include 'other' %}")
    assert render() == f"the chat template of {tmp_path}: line 2: the tag 'include' is not supported"


def test_a_long_conversation_fits_the_limits(lenient):
    turn = [say("user", "Why? " * 40), say("assistant", "", tool_calls=calls(ARGUMENTS)), say("tool", "So. " * 400)]
    request = {"messages": (turn + [say("assistant", "Because.")]) * 250, "tools": TOOLS, "add_generation_prompt": True}
    jobs = [{"template": path.read_text(), "chat": request} for path in public("templates").iterdir()]
    assert [answer for answer in ask(None, jobs) if " than " in answer.get("error", "")] == []
