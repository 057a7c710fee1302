"""CPU per search over 100,000 messages of one user, as a ratio to that over 10,000.

    python benchmarks/search_scaling.py [--messages 100000] [--queries 60]

Words follow Zipf's law over a vocabulary of 50,000, and messages have about 22 of them. The two
sizes take turns at the same queries, in one run.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import accumulate

import perdure

VOCABULARY = [f"w{rank}" for rank in range(50_000)]
ODDS = [*accumulate(1 / (rank + 2.7) for rank in range(len(VOCABULARY)))]
THREAD_MESSAGES = 20


def rows(count: int, per_thread: int) -> Iterator[dict[str, str]]:
    draw = random.Random(1)
    for n in range(count):
        words = draw.choices(VOCABULARY, cum_weights=ODDS, k=1 + int(draw.lognormvariate(2.8, 0.7)))
        text = " ".join(words + [f"ORD-{n}-XY"] * (n % 50 == 0))
        yield {
            "thread": f"t{n // per_thread}",
            "role": ("user", "assistant")[n % 2],
            "content": text,
        }


def queries(count: int, messages: int) -> dict[str, list[str]]:
    draw = random.Random(2)
    common, middling, rare = VOCABULARY[:50], VOCABULARY[200:2000], VOCABULARY[10_000:]
    shapes = {
        "an identifier": lambda: [f"ORD-{draw.randrange(0, messages, 50)}-XY"],
        "1 rare word": lambda: draw.sample(rare, 1),
        "3 rare words": lambda: draw.sample(rare, 3),
        "1 middling word": lambda: draw.sample(middling, 1),
        "3 middling words": lambda: draw.sample(middling, 3),
        "1 common word": lambda: draw.sample(common, 1),
        "3 common words": lambda: draw.sample(common, 3),
        "1 rare, 2 common": lambda: draw.sample(rare, 1) + draw.sample(common, 2),
        "8 words of text": lambda: draw.choices(VOCABULARY, cum_weights=ODDS, k=8),
    }
    return {name: [" ".join(shape()) for _ in range(count)] for name, shape in shapes.items()}


def compare(large: int, per_thread: int, count: int) -> None:
    sizes = (large // 10, large)
    with (
        tempfile.TemporaryDirectory() as folder,
        perdure.open(f"{folder}/small") as small_store,
        perdure.open(f"{folder}/large") as large_store,
    ):
        stores = (small_store, large_store)
        for store, size in zip(stores, sizes, strict=True):
            given, start = [*rows(size, per_thread)], time.process_time()
            threads = store.import_messages(given).threads
            cpu_s = time.process_time() - start
            print(f"{size:,} messages in {threads:,} threads: imported in {cpu_s:.1f} s of CPU")
        for name, texts in queries(count, sizes[0]).items():
            costs: tuple[list[float], ...] = ([], [])
            for text in texts:
                for store, own in zip(stores, costs, strict=True):
                    start = time.process_time()
                    store.search(text)
                    own.append(1000 * (time.process_time() - start))
            less, more = map(statistics.median, costs)
            print(f"  {name:18} {less:5.2f} ms  {more:5.2f} ms  ratio {more / less:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--queries", type=int, default=60)
    args = parser.parse_args()
    for per_thread in (args.messages, THREAD_MESSAGES):
        compare(args.messages, per_thread, args.queries)


if __name__ == "__main__":
    main()
