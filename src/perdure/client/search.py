"""Searching a user's threads."""

import math
from dataclasses import dataclass
from datetime import datetime

from perdure.client.history import as_message_event, find_thread, given_id
from perdure.core.log import Match
from perdure.core.meaning import Meaning
from perdure.core.text import clean
from perdure.errors import InputError
from perdure.models.encoders import reranker
from perdure.models.encoders.encoder import Encoder
from perdure.store.contract import Store
from perdure.system.clock import as_datetime
from perdure.system.concurrency import in_thread
from perdure.threads.inputs import checked_id
from perdure.visibility.viewer import search_shown

RERANKED = 30  # how many of the best hits the reranker reorders
RANK_WEIGHT = 3.0  # the index's order still counts, since only the index knows neighbours and dates
MAX_RERANKED_CHARS = 1000  # of a query

MAX_LIMIT = 100_000


@dataclass(frozen=True, slots=True)
class Hit:
    """A message that a search found. For a long message, `text` is the best matching passage."""

    thread: str
    message_id: str | None
    text: str
    at: datetime
    seq: int
    role: str


def check_search(query: object, limit: object) -> None:
    """Raise InputError unless these are a text and a number of results."""
    if not isinstance(query, str):
        raise InputError(f"A query must be a string, not {type(query).__name__}.")
    if not isinstance(limit, int) or not 0 < limit <= MAX_LIMIT:
        raise InputError(f"limit must be a whole number from 1 to {MAX_LIMIT:,}, not {limit!r}.")


async def search_threads(
    store: Store,
    user: str,
    query: str,
    limit: int,
    thread: str | None,
    rerank: bool,
    *,
    end_user: bool,
    meaning: Meaning,
    zone: str = "",
) -> list[Hit]:
    """Check the arguments of `AsyncStore.search`, and run the search."""
    check_search(query, limit)
    log = None if thread is None else await find_thread(store, user, checked_id(thread, "thread"))
    model = await in_thread(reranker.load) if rerank else None
    wanted = max(limit, RERANKED) if model else limit
    matches = await search_shown(
        store,
        user,
        query,
        log=log.id if log else None,
        limit=wanted,
        end_user=end_user,
        zone=zone,
        meaning=meaning,
    )
    if model and matches:
        matches[:RERANKED] = await in_thread(lambda: _reranked(model, query, matches[:RERANKED]))
    return [_hit(match) for match in matches[:limit]]


def _reranked(model: Encoder, query: str, matches: list[Match]) -> list[Match]:
    def with_speaker(match: Match) -> str:
        words = match.record.event.words()
        return f"{words.speaker}: {match.passage}" if words and words.speaker else match.passage

    logits = model.scores(clean(query[:MAX_RERANKED_CHARS]), [*map(with_speaker, matches)])
    blend = [logit - RANK_WEIGHT * math.log(rank) for rank, logit in enumerate(logits, 1)]
    return [matches[at] for at in sorted(range(len(matches)), key=lambda at: -blend[at])]


def _hit(match: Match) -> Hit:
    record = match.record
    if (message := as_message_event(record)) is None:  # a component's own event
        return Hit(match.thread, None, match.passage, as_datetime(record.at_ms), record.seq, "note")
    at = as_datetime(message.said_ms or 0)
    return Hit(match.thread, given_id(message), match.passage, at, record.seq, message.role)
