"""Every flag and variable that llama.cpp documents is mapped, ignored with the note, or refused by name."""

import os
import re
from dataclasses import dataclass

import pytest
from source_packages import llama_cpp
from support import evaluate, execute, row_errors

TOOLS = [("offload-run", "cli"), ("offload-run", "completion"), ("offload-serve", "server")]


@dataclass
class Documented:
    names: list
    values: int
    variable: str | None


def documented(tool):
    """The rows of the tables that llama.cpp generates from its own parser."""
    text = (llama_cpp() / "tools" / tool / "README.md").read_text()
    rows = []
    for usage, meaning in re.findall(r"^\| `(-[^`]*)` \| (.*)$", text, re.MULTILINE):
        names, hint = re.fullmatch(r"((?:-[\w.-]+, +)*-[\w.-]+) ?(.*)", usage).groups()
        variable = re.search(r"\(env: (LLAMA_ARG_\w+)\)", meaning)
        values = {"": 0, "START END": 2}.get(hint, 1)
        rows.append(Documented(re.split(", +", names), values, variable and variable[1]))
    assert len(rows) > 100
    return rows


def complaints(program, *flags, **variables):
    """Stops before a model is opened, or an address listened on: the last flag has a wrong value."""
    return execute(program, *flags, "--mem", "wrong", env=os.environ | variables, expect=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("program", "tool"), TOOLS)
def test_every_flag_is_known_and_takes_its_values(program, tool):
    for row in documented(tool):
        for name in row.names:
            said = complaints(program, name, *["7"] * row.values)
            assert not re.search("there is no flag|unexpected argument", said), said
            # Either parsing reached the last flag, or it stopped at this one's value.
            assert "--mem takes" in said or f"{name} takes" in said, said


@pytest.mark.slow
@pytest.mark.parametrize(("program", "tool"), TOOLS)
@pytest.mark.thorough
def test_every_variable_that_matters_is_read(program, tool, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    for row in documented(tool):
        if not row.variable:
            continue
        # No run has a model that exists, so each fails. Port 0 keeps a server off any port that is in use.
        fixed = ["--port", 0] if tool == "server" and "--port" not in row.names else []
        for name in {row.names[0], row.names[-1]}:
            value = "7" if row.values else "1"
            if name.startswith(("--no-", "-no")) and len(row.names) > 1:
                value = "0"
            flag = execute(program, name, *[value] * row.values, *fixed, expect=None).stderr
            variable = execute(program, *fixed, env=os.environ | {row.variable: value}, expect=None).stderr
            if "is not supported" in flag:
                assert f"{row.variable} is not supported" in variable, (name, variable)
            elif row.values and "ignoring" not in flag and name != "--draft":
                assert re.search(f"{row.variable}|--hf-file needs", variable), (name, variable)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64 --yarn-beta-fast 8 --yarn-beta-slow 2",
            dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, beta_fast=8.0, beta_slow=2.0),
        ),
        ("--rope-freq-scale 0.5 --rope-freq-base 500", dict(rope_type="linear", factor=2.0, rope_theta=500.0)),
    ],
)
def test_rope_flags_agree_with_transformers(tiny_model, tmp_path, flags, settings):
    plain = tiny_model("qwen3_moe", rope_parameters=dict(rope_type="default", rope_theta=1e4))
    scaled = tiny_model("qwen3_moe", rope_parameters=dict(rope_theta=1e4) | settings)

    def error(*more):
        logits = evaluate(tmp_path, plain.model, scaled.tokens, "--kv-type", "f32", *more).logits
        return row_errors(logits, scaled.logits).max()

    assert error(*flags.split()) < 1e-3 < 1e-2 < error()
