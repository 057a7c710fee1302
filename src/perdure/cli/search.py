"""`perdure search`: finds messages in a user's threads."""

import click

from perdure.cli.options import (
    embedder_option,
    json_option,
    read_rows,
    searching_client,
    store_option,
    user_option,
    with_store,
)
from perdure.cli.output import local_time, one_line, print_list
from perdure.client.search import Hit
from perdure.core.text import excerpt
from perdure.store.contract import Store

WIDTH = 100


@click.command()
@click.argument("words", metavar="QUERY", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1), default=10, metavar="N", help="Default: 10.")
@click.option("--thread", metavar="THREAD", help="Only in this thread.")
@click.option("--rerank", is_flag=True, help="Reorder with a local model: better, and slower.")
@embedder_option
@store_option
@user_option
@json_option
def search(
    words: tuple[str, ...],
    limit: int,
    thread: str | None,
    rerank: bool,
    embedder: str | None,
    store: str | None,
    user: str | None,
    as_json: bool,
) -> None:
    """Find messages in a user's threads, the best first."""
    query = " ".join(words)

    async def ask(source: Store) -> list[Hit]:
        return await searching_client(source, embedder).search(
            query, user=user, limit=limit, thread=thread, rerank=rerank
        )

    # A thread that is named must exist.
    hits = read_rows(store, ask) if thread is None else with_store(store, ask)
    rows = [(h.thread, str(h.seq), local_time(h.at), h.role, _excerpt(h, query)) for h in hits]
    header = ("THREAD", "SEQ", "AT", "ROLE", "TEXT")
    print_list(hits, header, rows, as_json, "Nothing matches.")


def _excerpt(hit: Hit, query: str) -> str:
    """Return one line of the hit's text that shows the query's most specific word."""
    text = " ".join(hit.text.split())
    start, _ = excerpt(text, query, WIDTH - len("..."))
    return one_line(f"...{text[start:]}" if start else text, WIDTH)
