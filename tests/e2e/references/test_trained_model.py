"""A trained MoE from the hub, streamed with a quarter of its experts in memory, against transformers."""

import json

import numpy as np
import pytest
from support import execute, offload_run, row_errors

pytestmark = pytest.mark.slow

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODEL = ("-m", f"hf:{NAME}", "--cache-slots", 192, "--kv-type", "f32", "--no-profile")


@pytest.fixture(scope="module")
def reference():
    import torch
    import transformers

    fetched = offload_run(*MODEL, "--tokens", 1, "-n", 0, expect=None, timeout=1800)
    if fetched.returncode == 1 and "hf:" in fetched.stderr:
        pytest.skip(f"the hub does not serve it: {fetched.stderr}")
    assert fetched.returncode == 0, fetched.stderr
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, local_files_only=True)
    with torch.no_grad():
        yield model, transformers.AutoTokenizer.from_pretrained(NAME, local_files_only=True)


def test_logits_and_greedy_text(reference, tmp_path):
    import torch

    model, tokenizer = reference
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
    chat = ("--system", messages[0]["content"], "-p", messages[1]["content"])
    result = offload_run(*MODEL, *chat, "-n", 24, "--temp", 0, "--logits-out", tmp_path / "logits.f32")
    logits = np.fromfile(tmp_path / "logits.f32", "<f4").reshape(-1, model.config.vocab_size)

    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = logits[len(prompt) - 1 :].argmax(axis=1).tolist()
    expected = model(torch.tensor([prompt + answer[:-1]])).logits[0].numpy()
    assert expected[len(prompt) - 1 :].argmax(axis=1).tolist() == answer
    assert result.stdout == tokenizer.decode(answer, skip_special_tokens=True) + "\n"
    assert "scatter" in result.stdout
    assert row_errors(logits, expected).max() < 1e-3


def test_perplexity(reference, tmp_path):
    import torch

    model, tokenizer = reference
    text = (
        "Experts stay on disk until a router asks for them, and a small cache keeps the ones that it asks for most. "
        * 2
    )
    (tmp_path / "text.txt").write_text(text)
    result = execute("offload-bench", "perplexity", *MODEL, "-f", tmp_path / "text.txt", "-c", 32, "--json")
    window = torch.tensor(tokenizer(text)["input_ids"][:32])
    loss = torch.nn.functional.cross_entropy(model(window[None]).logits[0, 15:31], window[16:])
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
