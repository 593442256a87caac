"""What the tokenizer and template tests share: the driver, and the files that they read."""

import json
import subprocess
from pathlib import Path
from typing import Any

import pytest
from suites import SHARED, forbid_in_the_plain_suite
from support import BUILD, shared

DRIVER = BUILD / "tests/drivers/text-driver"
PUBLIC = SHARED / "public"
HUB_MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ADD_ENDS, PARSE_CONTROL = 1, 2
SHOW_CONTROL, TEXT_START = 1, 2


def public(name: str) -> Path:
    return shared(f"public/{name}")


def hub_folder(repository: str, folder: Path) -> Path:
    """Fill a folder with the repository's tokenizer files."""
    from huggingface_hub import hf_hub_download

    forbid_in_the_plain_suite(f"a download of {repository}")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        try:
            (folder / name).symlink_to(hf_hub_download(repository, name))
        except OSError as error:
            pytest.skip(f"{repository} cannot be downloaded: {error}")
    return folder


def reference_template(source: str) -> Any:
    """Compile a template with Jinja, as transformers sets it up."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


def run_driver(model: Path | None, jobs: list[dict[str, Any]]) -> subprocess.CompletedProcess[str]:
    lines = "".join(json.dumps(job) + "\n" for job in jobs)
    command = [DRIVER, model] if model else [DRIVER]
    return subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", timeout=240)


def ask(model: Path | None, jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    result = run_driver(model, jobs)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]


def encode(model: Path, texts: list[str], flags: int = 0) -> list[Any]:
    """Return each text's ids, or its error."""
    return [answer.get("ids", answer) for answer in ask(model, [{"encode": text, "flags": flags} for text in texts])]


def decode(model: Path, rows: list[list[int]], flags: int = 0) -> list[str]:
    return [answer["text"] for answer in ask(model, [{"decode": ids, "flags": flags} for ids in rows])]
