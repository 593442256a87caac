"""Answers that follow a grammar in GBNF, or a regular expression."""

import json
import re

import pytest
from source_packages import llama_cpp
from support import offload_run
from test_replies import QUESTION, QWEN
from turn_support import EOS, Reply, source


@pytest.mark.parametrize(
    "grammar, good, bad",
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["ye", "yesno", " no", ""]),
        ('root ::= [a-c]{2,3} [^a-z\\n]? "!"*', ["ab", "abc🌧!!"], ["a", "abca", "ab\n"]),
        ('root ::= item+\nitem ::= "(" item* ")" # nested\n', ["()", "(()())()"], ["(", "())"]),
        ('root ::= (\n  "\\x41" |\n  "\\u00e9"\n) .', ["Ax", "é\n"], ["A", "Bx"]),
        ('root ::= a-b{2}\r\na-b ::= "x" |\r\n', ["", "x", "xx"], ["xxx"]),
        ('root ::= "a"{0} "b"{2,}', ["bb", "bbbbb"], ["abb", "b"]),
    ],
)
def test_a_grammar_allows_its_texts_and_no_others(grammar, good, bad, turns):
    assert turns.allowed({"grammar": grammar}, good + bad) == good


@pytest.mark.parametrize(
    "grammar, words",
    [
        ('answer ::= "a"', 'no rule named "root"'),
        ("root ::= other", '"other"'),
        ('root ::= "a"\nb ::= [a-', "line 2"),
        ('root ::= root "a" | "b"', "begin with itself"),
        ('root ::= "a" root', "no text"),
        ('root ::= "a"{3', "line 1"),
        ("root ::= " + "(" * 1000, "line 1"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_cause(grammar, words, turns):
    assert words in turns.one(None, {"grammar": grammar})["error"]


@pytest.mark.reference
def test_the_grammars_that_come_with_llama_cpp(turns):
    grammars = {path.stem: path.read_text() for path in (llama_cpp() / "grammars").glob("*.gbnf")}
    assert len(grammars) >= 8
    finished = {}
    for name, grammar in grammars.items():
        replies = map(Reply.of, turns.sample(None, {"grammar": grammar}, 20, phrases=['"', "}", "]", "\n", EOS]))
        finished[name] = [reply.text for reply in replies if reply.end]
    assert finished["json"] and all(isinstance(json.loads(text), dict) for text in finished["json"])
    assert finished["list"] and all(re.fullmatch(r"(- [^\n]+\n)+", text) for text in finished["list"])
    assert turns.allowed({"grammar": grammars["chess"]}, ["1. e4 e5\n2. Nf3 Nc6\n", "1. e9 e5\n"]) == [
        "1. e4 e5\n2. Nf3 Nc6\n"
    ]


@pytest.mark.reference
def test_a_grammar_begins_after_the_thinking_and_its_text_holds_no_markers(turns):
    request = {"messages": QUESTION, "grammar": 'root ::= "a</think>b"'}
    answer = turns.follow(source(QWEN), request, "<think>\nHm.\n</think>\n\na</think>b" + EOS)
    assert Reply.of(answer) == Reply("a</think>b", "Hm.")


def test_a_regular_expression_covers_the_whole_answer(turns):
    assert turns.allowed({"regex": r"\d+(\.\d\d)?"}, ["1", "1.50", "1.5", "a1"]) == ["1", "1.50"]


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_grammar_file_as_editors_save_it(encoding, newline, demo_model, tmp_path):
    path = tmp_path / "answer.gbnf"
    path.write_text('# Two words\nroot ::= word " " word\nword ::= "café"\n', encoding=encoding, newline=newline)
    assert offload_run("-m", demo_model, "--raw", "-p", "a", "--grammar-file", path).stdout == "café café\n"


def test_an_answer_that_is_cut_short_fails_the_command(demo_model):
    flags = ("-m", demo_model, "--raw", "-p", "a", "--grammar", 'root ::= "1250000"')
    assert offload_run(*flags).stdout == "1250000\n"
    result = offload_run(*flags, "-n", 3, expect=1)
    assert result.stdout == "125\n" and "cut short" in result.stderr
