"""JSON Schema's keywords, against the JSON-Schema-Test-Suite, the jsonschema package and pydantic."""

import datetime
import decimal
import ipaddress
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from source_packages import json_schema_test_suite
from test_constraints import closing_phrases
from test_replies import QUESTION, QWEN_XML
from turn_support import EOS, Reply, formatted, source

VALIDATORS = {"draft2020-12": jsonschema.Draft202012Validator, "draft7": jsonschema.Draft7Validator}
# The reasons for which one of the suite's schemas may be refused.
REFUSALS = re.compile(r"points to nothing in the schema|\$dynamicRef|no value can satisfy")


def suite(draft):
    """The groups of tests, less those that need a meta-schema of their own from a server."""
    files = sorted((json_schema_test_suite() / draft).glob("*.json"))
    groups = [group for path in files if path.stem != "vocabulary" for group in json.loads(path.read_text())]
    # Draft 7 ignored the keywords beside a "$ref". We follow the later drafts, which apply them.
    return [group for group in groups if draft != "draft7" or "sibling" not in group["description"]]


def exactly(text):
    """Python's floats would call 0.0075 no multiple of 0.0001."""

    def number(digits):
        value = decimal.Decimal(digits)
        return int(value) if value == value.to_integral_value() else value

    return json.loads(text, parse_float=number)


def is_valid(draft, schema, text):
    with decimal.localcontext(prec=1000):
        return VALIDATORS[draft](exactly(json.dumps(schema))).is_valid(exactly(text))


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize("draft", VALIDATORS)
def test_a_finished_answer_fits_each_schema_of_the_suite(draft, turns):
    groups = [group for group in suite(draft) if "\\p{" not in json.dumps(group["schema"])]  # beyond Python's `re`
    phrases = [turns.encode(phrase) for phrase in ['"', "}", "]", ",", EOS]]
    jobs = [
        {"request": formatted(group["schema"]), "sample": {"seed": seed, "max_tokens": 120, "phrases": phrases}}
        for group in groups
        for seed in range(6)
    ]
    finished = 0
    for job, answer in zip(jobs, turns.run(jobs), strict=True):
        schema = job["request"]["response_format"]["json_schema"]["schema"]
        if "error" in answer:
            assert REFUSALS.search(answer["error"]), (schema, answer["error"])
        elif "unfit" in answer:
            assert answer["unenforced"], (schema, answer["unfit"])
        elif (reply := Reply.of(answer)).end:
            assert is_valid(draft, schema, reply.text), (schema, reply.text)
            finished += 1
    assert finished > 0.6 * len(jobs)


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize("draft", VALIDATORS)
def test_the_final_check_agrees_with_the_suite(draft, turns):
    cases = [(group["schema"], case) for group in suite(draft) for case in group["tests"]]
    jobs = [
        {"request": formatted(schema), "reply": turns.encode(json.dumps(case["data"]) + EOS)} for schema, case in cases
    ]
    wrong = []
    for (schema, case), answer in zip(cases, turns.run(jobs), strict=True):
        if "no value can satisfy" in answer.get("error", ""):
            assert not case["valid"], schema
        # The suite takes a format for a remark, and we enforce it.
        elif "error" not in answer and "format" not in answer.get("unfit", ""):
            wrong += [(schema, case)] if case["valid"] == ("unfit" in answer) else []
    assert wrong == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN_XML, "GLM-4.7-Flash", "google-gemma-4-31B-it"])
def test_calls_in_other_notations_fit_each_schema_of_the_suite(name, turns, lenient):
    schemas = [group["schema"] for group in suite("draft2020-12")]
    schemas = [schema for schema in schemas if not re.search(r'Ref"|\$ref|\\p\{', json.dumps(schema))]
    phrases = [turns.encode(phrase) for phrase in closing_phrases(name)]
    jobs = []
    for seed, schema in enumerate(schemas * 2):
        tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": schema}, "required": ["a"]}}
        request = {"messages": QUESTION, "tools": [tool], "tool_choice": "required", "enable_thinking": False}
        how = {"seed": seed, "max_tokens": 150, "phrases": phrases}
        jobs.append({"template": source(name), "request": request, "sample": how})
    delivered = 0
    for schema, answer in zip(schemas * 2, turns.run(jobs), strict=True):
        for kind, text, _ in answer.get("events", []):
            if kind == "call":
                assert is_valid("draft2020-12", {"properties": {"a": schema}, "required": ["a"]}, text), (schema, text)
                delivered += 1
    assert delivered > 0.5 * len(jobs)


FORMATS = {
    "date": datetime.date,
    "time": datetime.time,
    "date-time": pydantic.AwareDatetime,
    "duration": datetime.timedelta,
    "uuid": uuid.UUID,
    "uri": pydantic.AnyUrl,
    "ipv4": ipaddress.IPv4Address,
}


@pytest.mark.parametrize("name", FORMATS)
def test_pydantic_parses_each_format(name, turns):
    replies = [Reply.of(answer) for answer in turns.sample(None, formatted({"type": "string", "format": name}), 100)]
    texts = [reply.text for reply in replies if reply.end]
    assert len(texts) > 50
    for text in texts:
        pydantic.TypeAdapter(FORMATS[name]).validate_json(text)


@pytest.mark.reference
@pytest.mark.parametrize("name", [*FORMATS, "email"])
def test_no_invalid_string_of_the_suite_can_be_written(name, turns):
    groups = json.loads((json_schema_test_suite() / f"draft2020-12/optional/format/{name}.json").read_text())
    cases = {json.dumps(case["data"], ensure_ascii=False): case["valid"] for case in groups[0]["tests"]}
    cases = {text: valid for text, valid in cases.items() if text.startswith('"')}
    written = turns.allowed(formatted({"type": "string", "format": name}), list(cases))
    assert written and all(cases[text] for text in written)


# The last three are what zod writes for an e-mail address, a UUID and a date.
PATTERNS = [
    (r"^[A-Z]{2}-\d{4}$", "AB-1234"),
    (r"ab+c", "xx abbc yy"),
    (r"^(cat|dog)s?", "dogs bark"),
    (r"\.txt$", "notes.txt"),
    (r'^["\\\n]é[^a-z]$', "\\é🌧"),
    (r"^(?=.*[A-Z])(?=.*\d).{4,8}$", "abC1"),
    (r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$", "a.b@c.org"),
    (r"^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}|00000000-0000-0000)$", "123e4567-e89b-12d3"),
    (r"^(?:\d{4}-(?:(?:0[13578]|1[02])-(?:0[1-9]|[12]\d|3[01])|02-(?:0[1-9]|1\d|2[0-8])))$", "2026-12-31"),
]


@pytest.mark.parametrize("pattern, example", PATTERNS)
def test_patterns_are_enforced_while_decoding(pattern, example, turns):
    request = formatted({"type": "string", "pattern": pattern, "maxLength": 24})
    answers = turns.sample(None, request, 30)
    assert answers[0]["unenforced"] is None
    for reply in map(Reply.of, answers):
        value = json.loads(reply.text)
        assert re.search(pattern, value, re.ASCII) and len(value) <= 24
    assert turns.allowed(request, [json.dumps(example, ensure_ascii=False)])


def test_a_pattern_that_is_not_regular_is_checked_at_the_end(turns):
    request = formatted({"type": "string", "pattern": r"^(\w)\1$"})
    assert Reply.of(turns.follow(None, request, '"aa"' + EOS)) == Reply('"aa"')
    assert '"pattern"' in turns.follow(None, request, '"ab"' + EOS)["unfit"]


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 2**64 - 1, "maximum": 2**64 + 2},
        {"exclusiveMinimum": -(10**40), "maximum": 3 - 10**40},
        {"minimum": 9007199254740993, "exclusiveMaximum": 9007199254740995},
        {"minimum": -20, "maximum": 100, "multipleOf": 7},
    ],
)
def test_bounds_of_any_size_are_exact(bounds, turns):
    schema = {"type": "integer"} | bounds
    numbers = sorted({bound + step for bound in bounds.values() for step in range(-15, 15)})
    expected = [str(number) for number in numbers if jsonschema.Draft202012Validator(schema).is_valid(number)]
    assert turns.allowed(formatted(schema), list(map(str, numbers))) == expected


class Line(pydantic.BaseModel):
    code: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{3}\d{2}$")]
    count: Annotated[int, pydantic.Field(gt=0, le=500, multiple_of=5)]
    price: float | None


class Order(pydantic.BaseModel):
    id: uuid.UUID
    placed: datetime.datetime
    due: datetime.date
    state: Literal["open", "paid"]
    lines: Annotated[list[Line], pydantic.Field(min_length=1, max_length=2)]
    size: tuple[int, float]


def test_a_pydantic_model_parses_whatever_is_written(turns):
    replies = [Reply.of(answer) for answer in turns.sample(None, formatted(Order.model_json_schema()), 40, 800)]
    texts = [reply.text for reply in replies if reply.end]
    assert len(texts) > 20
    for text in texts:
        Order.model_validate_json(text)
