"""What the tests of packs share."""

import numpy as np
from support import evaluate, execute

GENERATE = ["-n", 6, "--ignore-eos"]


def offload_pack(*arguments, **options):
    return execute("offload-pack", *arguments, **options)


def make_pack(source, path, *flags, **options):
    offload_pack(source, "-o", path, *flags, **options)
    return path


def flip(path, *offsets):
    with path.open("r+b") as file:
        for offset in offsets:
            file.seek(offset)
            byte = file.read(1)[0]
            file.seek(offset)
            file.write(bytes([byte ^ 0x10]))


def assert_same_logits(folder, reference, model, *flags):
    """Returns the model's outcome, which must be that of the reference's own files."""
    expected = evaluate(folder, reference.model, reference.tokens, *GENERATE)
    outcome = evaluate(folder, model, reference.tokens, *GENERATE, *flags)
    assert np.array_equal(outcome.logits, expected.logits) and outcome.stdout == expected.stdout
    return outcome
