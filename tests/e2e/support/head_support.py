"""Runs MTP heads, and compares them with what llama.cpp computed."""

import subprocess

import numpy as np
from draft_heads import GUESSES, HEAD_TOKENS, RECORDED_HEADS, RECORDED_LOGITS, guessing_places
from support import BUILD, id_list


def head_logits(model, head="-", restored=False, program="tests/drivers/head-driver", device="cpu"):
    command = [BUILD / program, model, head, device, id_list(HEAD_TOKENS), *["restored"] * restored]
    result = subprocess.run(command, capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode()
    return np.frombuffer(result.stdout, np.float32).reshape(GUESSES * len(guessing_places()), -1)


def check_head(family, model, head="-", restored=False, tolerance=0.01, **options):
    expected = np.load(RECORDED_HEADS / f"{family}.npy")[1 if restored else 0]
    assert np.abs(head_logits(model, head, restored, **options)[:, :RECORDED_LOGITS] - expected).max() < tolerance
