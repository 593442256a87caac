"""Times constrained sampling on a large vocabulary: masking.py BUILD VOCABULARY.

The logits are random, so the text wanders through the costliest states, inside strings above all.
"""

import json
import statistics
import subprocess
import sys
from typing import Any

TOKENS = 400
STRING = {"type": "string"}
FORMATTED = [STRING | {"format": "date-time"}, STRING | {"format": "uuid"}]
SCHEMAS: dict[str, Any] = {
    "no constraint": None,
    "strings": {"type": "array", "items": STRING, "minItems": 50},
    "a counted string": STRING | {"minLength": 2000, "maxLength": 3000},
    "any object": {"type": "object", "required": [f"k{i}" for i in range(50)]},
    "bounded numbers": {"type": "array", "items": {"type": "number", "minimum": -1e9, "maximum": 3e9}, "minItems": 99},
    "dates and UUIDs": {"type": "array", "items": {"anyOf": FORMATTED}, "minItems": 60},
    "a pattern": STRING | {"pattern": "^([A-Z][a-z]+[ ,]){200}$"},
    "an enum of 4,000": {"type": "array", "items": {"enum": [f"{i * 7919:x}" for i in range(4000)]}, "minItems": 60},
}


def milliseconds(build: str, vocabulary: str, schema: Any) -> list[float]:
    request = {"response_format": {"type": "json_schema", "schema": schema}} if schema else {}
    job = json.dumps({"request": request, "sample": {"seed": 1, "max_tokens": TOKENS}})
    output = subprocess.check_output([f"{build}/tests/drivers/turn-driver", vocabulary], input=job, text=True)
    return [1000 * seconds for seconds in json.loads(output)["seconds"]]


def main() -> None:
    print(f"{'ms to sample a token':20} median   99%  most")
    for name, schema in SCHEMAS.items():
        times = sorted(milliseconds(sys.argv[1], sys.argv[2], schema))
        print(f"{name:20} {statistics.median(times):6.2f} {times[len(times) * 99 // 100]:5.2f} {times[-1]:5.2f}")


if __name__ == "__main__":
    main()
