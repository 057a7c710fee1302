"""A query over a large CSV file: its peak memory, and how much a second query saves.

    python benchmarks/large_csv.py [--mb 1024] [--memory-mb 1024]

Each query is a `perdure sql` process of its own, in a temporary project. Unix only.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

QUERY = """
    SELECT count(*) AS orders, sum(units) AS units, count(DISTINCT zip) AS zips, max(day) AS last
    FROM sales
"""
REGIONS = ("north", "south", "east", "west")
BLOCK_ROWS = 100_000


class Run(NamedTuple):
    answer: tuple[int, int]
    time_s: float
    peak_mb: float


def generate(path: Path, size_mb: int) -> tuple[int, int]:
    """Returns the number of rows and the sum of their units."""
    seeded = random.Random(0)
    units = [seeded.randrange(1, 100) for _ in range(BLOCK_ROWS)]
    block = [
        f"{date(2020, 1, 1) + timedelta(seeded.randrange(1800))},{seeded.choice(REGIONS)},"
        f"{seeded.randrange(100_000):05},{count},{seeded.uniform(1, 900):.2f},"
        f'"Order {seeded.getrandbits(64):x}, by post"\n'
        for count in units
    ]
    blocks = 0
    with path.open("wb") as file:
        file.write(b"id,day,region,zip,units,price,remark\n")
        while file.tell() < size_mb << 20:
            rows = enumerate(block, blocks * BLOCK_ROWS)
            file.write("".join(f"{id},{row}" for id, row in rows).encode())
            blocks += 1
    return blocks * BLOCK_ROWS, blocks * sum(units)


def query(root: Path) -> Run:
    command = [sys.executable, "-m", "perdure", "sql", "--json", "--store", "store.db", QUERY]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as process:
        _, status, usage = os.wait4(process.pid, 0)
        elapsed_s, (printed, _) = time.perf_counter() - start, process.communicate()
    if status:
        sys.exit("The query failed.")
    row = json.loads(printed)
    peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Run((row["orders"], row["units"]), elapsed_s, peak_mb)


def report(name: str, run: Run, expected: tuple[int, int]) -> None:
    print(f"{name:<16}{run.time_s:8.2f} s{run.peak_mb:8,.0f} MB at peak", flush=True)
    if run.answer != expected:
        sys.exit(f"The answer is {run.answer}, and should be {expected}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=1024, help="the size of the file")
    parser.add_argument("--memory-mb", type=int, default=1024, help="the setting memory_mb")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "perdure.toml").write_text(f"[sql]\nmemory_mb = {given.memory_mb}\n")
        (root / "data").mkdir()
        rows, units = generate(path := root / "data" / "sales.csv", given.mb)
        print(f"{path.stat().st_size >> 20:,} MB, {rows:,} rows", flush=True)
        report("first query", first := query(root), (rows, units))
        report("second query", second := query(root), (rows, units))
        with path.open("a") as file:
            file.write(f"{rows},2025-01-01,north,01067,7,1.50,added\n")
        report("after a change", changed := query(root), (rows + 1, units + 7))
    peak_mb = max(run.peak_mb for run in (first, second, changed))
    print(f"The second query takes {second.time_s / first.time_s:.1%} of the first one's time.")
    print(f"The peak is {peak_mb:,.0f} MB, against a limit of {given.memory_mb:,} MB.")
    sys.exit(peak_mb > given.memory_mb)


if __name__ == "__main__":
    main()
