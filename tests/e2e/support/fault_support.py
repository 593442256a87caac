"""What the tests of bad machines, bad files and growth share."""

import os
import resource

from suites import skip_on_this_machine
from support import BUILD, execute, offload_run

QUESTION = ("-p", "Is it raining?", "-n", 12, "--temp", 0, "--ignore-eos", "-b", 8, "-t", 2)
PAGED = (*QUESTION, "--cache-slots", 3, "--no-profile")


def preloaded(name):
    """The variables that load a library of tests/faults into a program, even one built with the address sanitizer."""
    return {
        "LD_PRELOAD": str(BUILD / f"tests/faults/lib{name}.so"),
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
    }


def bad_disk(setting):
    """An environment in which reads go wrong, as tests/faults/bad_disk.c describes. It needs --io threads."""
    return os.environ | preloaded("bad-disk") | {"BAD_DISK": setting}


def restricted(what):
    if execute("tests/drivers/restrict", what, "/bin/true", expect=None).returncode == 77:
        skip_on_this_machine(f"the restriction '{what}' cannot be set up here")
    return [BUILD / "tests/drivers/restrict", what]


def limit_files(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def need_direct_reads(model):
    if "O_DIRECT" in offload_run("-m", model, *PAGED).stderr:
        skip_on_this_machine("this file system has no O_DIRECT")


def answer(folder, model, *flags, **options):
    """The logits of a paged run, and what it said."""
    logits = folder / "logits.f32"
    result = offload_run("-m", model, *PAGED, "--logits-out", logits, *flags, **options)
    return logits.read_bytes(), result.stderr


def last_line(result):
    return result.stderr.splitlines()[-1]
