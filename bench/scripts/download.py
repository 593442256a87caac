#!/usr/bin/env python3
"""Compare a download over several connections with one over a single connection.

The tests' mock hub serves a file of random bytes, and limits the speed of each connection. The single
connection is the same downloader's, against a mock that ignores Range. Both times include the checksum.

    download.py build/tests/drivers/hub-driver --mib 64 --mib-per-second 4
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/e2e/support"))
from mock_hub import REPOSITORY, MockHub

MIB = 1 << 20


def download_seconds(driver: Path, data: bytes, bytes_per_second: float, ignore_range: bool) -> float:
    hub = MockHub()
    try:
        hub.publish({"model.gguf": data})
        hub.bytes_per_second = bytes_per_second
        hub.fail("GET /files/", times=sys.maxsize, ignore_range=ignore_range)
        with tempfile.TemporaryDirectory() as home:
            command = [str(driver), "download", f"hf:{REPOSITORY}"]
            start = time.monotonic()
            subprocess.run(command, env=hub.environment(home), check=True, capture_output=True)
            return time.monotonic() - start
    finally:
        hub.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("driver", type=Path)
    parser.add_argument("--mib", type=int, default=64, help="the size of the file")
    parser.add_argument("--mib-per-second", type=float, default=4, help="the limit of each connection")
    args = parser.parse_args()
    data = random.Random(0).randbytes(args.mib * MIB)
    one = download_seconds(args.driver, data, args.mib_per_second * MIB, ignore_range=True)
    several = download_seconds(args.driver, data, args.mib_per_second * MIB, ignore_range=False)
    print(f"one connection {one:.1f} s, several {several:.1f} s: {one / several:.1f} times as fast")


if __name__ == "__main__":
    main()
