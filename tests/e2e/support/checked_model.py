"""A random model for the server, with the means to check each of its replies."""

import random

import numpy as np
import pytest
import tokenizers
from server_support import with_tokenizer
from support import evaluate

EXACT = ("--kv-type", "f32", "-c", 4096)


class Model:
    """Its replies are checked against a fresh offload-run, which has seen no other request."""

    def __init__(self, checkpoint, folder):
        self.path = with_tokenizer(checkpoint, folder)
        self.scratch = folder.parent
        self.tokenizer = tokenizers.Tokenizer.from_file(str(self.path / "tokenizer.json"))
        # Only whole words are generated, so that a reply's text gives its ids back.
        self.ids = {word: token for word, token in self.tokenizer.get_vocab().items() if word.startswith("word")}
        self.members = {"temperature": 0, "logit_bias": dict.fromkeys(map(str, self.ids.values()), 100)}

    def logits(self, tokens):
        return evaluate(self.scratch, self.path, tokens, *EXACT).logits

    def check(self, prompt, words, logprobs):
        reply = [self.ids[word] for word in words]
        rows = self.logits(prompt + reply[:-1])[len(prompt) - 1 :]
        rows = rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)
        assert logprobs == pytest.approx(rows[range(len(reply)), reply].tolist(), abs=2e-3)
        return reply

    def ask(self, server, prompt, count=4):
        return server.json("/v1/completions", {"prompt": prompt, "max_tokens": count, "logprobs": 0} | self.members)

    def check_completion(self, prompt, completion):
        logprobs = completion["choices"][0]["logprobs"]
        return self.check(prompt, logprobs["tokens"], logprobs["token_logprobs"])

    def complete(self, server, prompt, cached):
        """Returns the prompt with its reply."""
        completion = self.ask(server, prompt)
        assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] == cached, server.log
        return prompt + self.check_completion(prompt, completion)


def text(seed, length):
    """Texts of different seeds differ from their first token."""
    return [3 + seed, *random.Random(seed).choices(range(3, 259), k=length - 1)]
