"""Time and memory of `python -m data_prep` on many Dolly-sized rows.

    python scripts/benchmark_data_prep.py DATA/dolly/dolly.jsonl 100000 1000000

Each row is a Dolly row with the words of its instruction and context shuffled, so that rows are distinct.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from retort.io.files import read_json, read_jsonl, write_jsonl


def rows(dolly: Path, count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for row in islice(cycle(read_jsonl(dolly)), count):
        words = {column: row[column].split(" ") for column in ("instruction", "context")}
        yield row | {column: " ".join(rng.sample(some, len(some))) for column, some in words.items()}


def memory(process: psutil.Process) -> int:
    """Of the process and its workers, counting the pages that they share once."""
    with suppress(psutil.Error):
        return sum(member.memory_full_info().pss for member in [process, *process.children(recursive=True)])
    return 0


def measure(dolly: Path, count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch) / "rows.jsonl", Path(scratch) / "run"
        write_jsonl(data, rows(dolly, count))
        # Repeating 4,000 answers makes any contact in them recur, which would stop the run to ask.
        settings = ["model=smollm2_135m", f"data.path={data}", f"out={out}", "data.privacy.replace=@gmail.com"]
        started, peak = time.monotonic(), 0
        process = psutil.Popen([sys.executable, "-m", "data_prep", *settings], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, memory(process))
            time.sleep(0.5)
        seconds = time.monotonic() - started
        if process.returncode:
            sys.exit(process.returncode)
        report = read_json(out / "data/report.json")
    print(
        f"{count:,} rows: {seconds:.0f} s, peak {peak / 2**30:.2f} GiB; {report['rows']}, {report['rejected']}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dolly", type=Path)
    parser.add_argument("counts", type=int, nargs="+")
    options = parser.parse_args()
    for size in options.counts:
        measure(options.dolly, size)
