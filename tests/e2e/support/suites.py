"""A pytest plugin that divides the tests into two suites, and keeps the plain one fit for a bare clone.

OFFLOAD_SUITE chooses "plain" (./bootstrap test) or "references" (./bootstrap test-references); without it, pytest
runs both. A test belongs to the references if it lies in tests/e2e/references, has the marker `reference`, or uses a
fixture in REFERENCE_FIXTURES. Every other test is plain, and in the plain suite it fails if it imports a heavy
package, reads ../shared, downloads, or skips for anything but the machine.
"""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
SHARED = ROOT.parent / "shared"
REFERENCES_FOLDER = ROOT / "tests/e2e/references"
REFERENCE_FIXTURES = {"gguf_fixture", "tiny_model", "lenient"}
# What the tests import from tests/requirements-references.txt. A developer's .venv has them even for a plain run.
HEAVY_PACKAGES = ["torch", "transformers", "jinja2", "sentencepiece", "tiktoken", "pydantic_ai"]
SUITE = os.environ.get("OFFLOAD_SUITE")
MACHINE_SKIP = "not on this machine: "
REMEDY = "mark the test with @pytest.mark.reference, or make it do without"


def skip_on_this_machine(reason):
    """The only skip that the plain suite allows: for a processor, GPU, file system or kernel that lacks something."""
    pytest.skip(MACHINE_SKIP + reason)


def forbid_in_the_plain_suite(what):
    if SUITE == "plain":
        pytest.fail(f"a plain test needs {what}; {REMEDY}")


def watch_for_shared_files(event, arguments):
    """Python calls this for each file that it opens and each program that it starts."""
    if event == "open":
        words = [arguments[0]]
    elif event == "subprocess.Popen":
        words = arguments[1]
    else:
        return
    for word in words:
        if isinstance(word, str | Path) and os.path.abspath(word).startswith(f"{SHARED}/"):
            forbid_in_the_plain_suite(word)


def pytest_configure():
    if SUITE not in (None, "plain", "references"):
        raise pytest.UsageError(f"OFFLOAD_SUITE takes plain or references, not '{SUITE}'")
    if SUITE == "plain":
        os.environ["HF_HUB_OFFLINE"] = "1"
        # Python refuses to import a module whose entry is None.
        sys.modules.update(dict.fromkeys(HEAVY_PACKAGES))
        sys.addaudithook(watch_for_shared_files)


def pytest_ignore_collect(collection_path):
    if SUITE == "plain" and collection_path == REFERENCES_FOLDER:
        return True
    return None


def pytest_itemcollected(item):
    if item.path.is_relative_to(REFERENCES_FOLDER) or REFERENCE_FIXTURES & set(item.fixturenames):
        item.add_marker(pytest.mark.reference)


def suite_of(item):
    return "references" if item.get_closest_marker("reference") else "plain"


def pytest_collection_modifyitems(config, items):
    if SUITE:
        config.hook.pytest_deselected(items=[item for item in items if suite_of(item) != SUITE])
        items[:] = [item for item in items if suite_of(item) == SUITE]


def fail_if_skipped(report):
    if SUITE == "plain" and report.skipped and MACHINE_SKIP not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"a plain test may skip only with skip_on_this_machine; {REMEDY}\n{report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
