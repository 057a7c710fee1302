"""Defines the results of eval runs, saves and reads them, and compares two runs.

A run is one batch in the project's log: an event for each case, what it spent, and last its
summary. A case's event has its own sources, so an erasure takes only the texts that derive from
what was erased, and never a count.
"""

from datetime import datetime
from typing import Literal, NamedTuple, cast

from msgspec import Struct
from msgspec.structs import replace

from perdure.audit.usage_totals import Totals, UsageRecorded
from perdure.core.event import ERASED, Content, Event, Record, Source, stored
from perdure.core.log import PROJECT, Logs, SourceErased
from perdure.core.text import clean, one_line
from perdure.errors import NotFound
from perdure.store.aggregate import Aggregate, LogState
from perdure.store.contract import Store
from perdure.system.clock import as_datetime

EVALS = "evals"  # the kind of log

Outcome = Literal["passed", "failed", "error"]
Change = Literal["regressed", "fixed", "same", "unjudged", "added", "removed"]


class Verdict(Struct, frozen=True):
    """The result of one check. An "error" is a check that could not be made."""

    kind: str
    outcome: Outcome
    model_judged: bool = False
    expected: str = ""
    detail: str = ""

    @property
    def label(self) -> str:
        """The kind of check, as people are shown it."""
        return "model-judged" if self.model_judged else self.kind.replace("_", " ")

    def __str__(self) -> str:
        return "\n".join(filter(None, (f"{self.label}: {self.expected or ERASED}", self.detail)))


class Attempt(Struct, frozen=True):
    """One run of one case. If `cause` is set, the turn gave no answer to check."""

    outcome: Outcome
    seconds: float = 0.0
    usage: Totals = Totals()
    cause: str = ""
    verdicts: tuple[Verdict, ...] = ()
    answer: str = ""
    detail: str = ""
    calls: tuple[str, ...] = ()

    @property
    def stop(self) -> str:
        """Why the turn gave no answer, or "" if it gave one."""
        return f"{self.cause}: {self.detail or ERASED}" if self.cause else ""


class CaseResult(Struct, frozen=True):
    """All attempts at one case. `sources` are the messages that the case was copied from."""

    name: str
    attempts: tuple[Attempt, ...]
    model_judged: bool = False
    question: str = ""
    place: str = ""
    fingerprint: str = ""
    erased: bool = False
    sources: tuple[Source, ...] = ()

    def count(self, outcome: Outcome) -> int:
        """Return how many attempts had this `outcome`."""
        return sum(attempt.outcome == outcome for attempt in self.attempts)

    @property
    def outcome(self) -> Outcome:
        """The worst outcome of any attempt."""
        return "failed" if self.count("failed") else "error" if self.count("error") else "passed"

    @property
    def judged(self) -> int:
        """The number of attempts that passed or failed."""
        return len(self.attempts) - self.count("error")

    @property
    def score(self) -> str:
        """The passed and judged attempts, as in "2/3"."""
        return f"{self.count('passed')}/{self.judged}"

    @property
    def usage(self) -> Totals:
        """The usage of all attempts together."""
        return sum((attempt.usage for attempt in self.attempts), Totals())

    @property
    def seconds(self) -> float:
        """The time of all attempts together."""
        return sum(attempt.seconds for attempt in self.attempts)


class Run(Struct, frozen=True, kw_only=True):
    """An eval run. `passed`, `total` and `errors` count attempts. Saving sets `number` and `at`."""

    passed: int
    total: int
    errors: int = 0
    seconds: float = 0.0
    usage: Totals = Totals()
    model: str = ""
    judge: str = ""  # the model behind the model-judged checks, if there are any
    context: str = ""  # its version
    cases: tuple[CaseResult, ...] = ()
    spent: tuple[tuple[str, Totals], ...] = ()  # `usage`, by model
    number: int = 0
    at: datetime | None = None
    label: str = ""

    @property
    def cost(self) -> float | None:
        """The cost in US dollars, or None if any request has no price."""
        return self.usage.cost

    @property
    def failed(self) -> int:
        """The number of attempts that were judged and did not pass."""
        return self.total - self.passed - self.errors

    @property
    def pass_rate(self) -> float | None:
        """The share of the judged attempts that passed, or None if none was judged."""
        judged = self.total - self.errors
        return self.passed / judged if judged else None

    @property
    def score(self) -> str:
        """The score as text. The percentage is rounded down, so that 100% means all."""
        judged = self.total - self.errors
        return f"{self.passed}/{judged}" + (f" ({100 * self.passed // judged}%)" if judged else "")


class Pair(NamedTuple):
    """One case's results in two runs."""

    name: str
    change: Change
    before: CaseResult | None
    after: CaseResult | None

    @property
    def edited(self) -> bool:
        """Whether the case itself differs between the two runs."""
        prints = [case.fingerprint for case in (self.before, self.after) if case]
        return all(prints) and len(set(prints)) > 1

    @property
    def model_judged(self) -> bool:
        """Whether a model judged the case in either run."""
        return any(case.model_judged for case in (self.before, self.after) if case)


class Comparison(Struct, frozen=True):
    """The results of two runs, paired by case."""

    pairs: tuple[Pair, ...]

    def named(self, change: Change) -> tuple[str, ...]:
        """Return the names of the cases that had this `change`."""
        return tuple(pair.name for pair in self.pairs if pair.change == change)

    @property
    def regressed(self) -> tuple[str, ...]:
        """The names of the cases that pass a smaller share of their attempts."""
        return self.named("regressed")

    @property
    def fixed(self) -> tuple[str, ...]:
        """The names of the cases that pass a larger share of their attempts."""
        return self.named("fixed")

    @property
    def unjudged(self) -> tuple[str, ...]:
        """The names of the cases that had no judged attempt in one of the runs."""
        return self.named("unjudged")

    @property
    def worse(self) -> bool:
        """Whether any case passes a smaller share of its attempts, whatever else was fixed."""
        return bool(self.regressed)

    @property
    def verdict(self) -> str:
        """The comparison in one sentence."""
        if not (self.regressed or self.fixed or self.named("same")):
            return "Not comparable: no case was judged in both runs."
        word = "Worse" if self.worse else "Better" if self.fixed else "No change"
        partly = ""
        if in_one := len(self.named("added") + self.named("removed")):
            total = len(self.pairs)
            partly = f" The runs share only {total - in_one:,} of their {total:,} cases."
            word = word if self.worse or self.fixed else "Partly comparable"
        unjudged = f", {len(self.unjudged)} not judged" if self.unjudged else ""
        return (
            f"{word}: {len(self.regressed)} regressed, {len(self.fixed)} fixed{unjudged}.{partly}"
        )


def compare(before: Run, after: Run) -> Comparison:
    """Pair the cases of the runs `before` and `after` by name."""
    old, new = ({case.name: case for case in run.cases} for run in (before, after))
    sides = {name: (old.get(name), new.get(name)) for name in new | old}
    return Comparison(tuple(Pair(name, _change(*two), *two) for name, two in sides.items()))


def _change(before: CaseResult | None, after: CaseResult | None) -> Change:
    if not (before and after):
        return "added" if after else "removed"
    if not (before.judged and after.judged):
        return "unjudged"
    gain = after.count("passed") * before.judged - before.count("passed") * after.judged
    return "fixed" if gain > 0 else "regressed" if gain < 0 else "same"


@stored("EvalCaseRun", ignorable=True)
class EvalCaseRun(Event, frozen=True):
    """One case's result in a saved run. Erasure removes `whole`, and leaves `counts`."""

    counts: CaseResult  # with no texts
    whole: Content[CaseResult | None] = None


@stored("EvalRunKeyed", ignorable=True)
class EvalRunKeyed(Event, frozen=True):
    """The run `number` was saved under the key `once`."""

    once: str
    number: int

    def key(self) -> str:
        return f"key:{self.once}"


@stored("EvalRunSaved", ignorable=True)
class EvalRunSaved(Event, frozen=True):
    """A run's summary. The `cases` events just before it are the run's results."""

    summary: Run
    cases: int
    label: Content[str] = ""

    def key(self) -> str:
        return f"run:{self.summary.number}"


class _RunCount(LogState):
    """The number of the last run that was saved."""

    last = 0

    @property
    def size(self) -> int:
        return 1

    async def skip_to(self, logs: Logs, head: int) -> None:
        self.head, self.last = head, await _last_number(logs, self.log, head)

    def apply(self, record: Record) -> None:
        if isinstance(record.event, EvalRunSaved):
            self.last = record.event.summary.number


async def save_run(
    store: Store, run: Run, *, key: str = "", label: str = "", sources: tuple[Source, ...] = ()
) -> int:
    """Save `run` in `store`, and return its number.

    Args:
        key: If a run was saved under this key before, its number is returned and nothing is saved.
        label: A short description of the run.
        sources: What the run's texts may derive from. Texts whose source is erased are left out.
    """
    log = await store.open_log(EVALS, PROJECT, "")
    erased: set[str] = set()
    number = 0

    def decide(count: _RunCount) -> list[Event]:
        nonlocal number
        number = count.last + 1
        summary = replace(run, cases=(), number=number, at=None, label="")
        return [
            *(UsageRecorded(model, "eval", totals) for model, totals in run.spent),
            *([EvalRunKeyed(key, number)] if key else []),
            *(_case_event(case, (*case.sources, *sources), erased) for case in run.cases),
            EvalRunSaved(summary, len(run.cases), one_line(clean(label), 200)),
        ]

    runs = Aggregate(store, _RunCount, log.id)
    while True:
        try:
            result = await runs.update(decide, f"key:{key}" if key else None)
        except SourceErased as error:
            erased.add(error.args[0])
        else:
            return number if result.events else cast(int, await find_run(store, key))


async def save_spending(store: Store, spent: dict[str, Totals]) -> None:
    """Record the usage, by model, of a run that did not finish."""
    if spent:
        log = await store.open_log(EVALS, PROJECT, "")
        await store.append(log.id, [UsageRecorded(m, "eval", used) for m, used in spent.items()])


async def find_run(store: Store, key: str) -> int | None:
    """Return the number of the run that was saved under `key`, if any."""
    log = await store.find_log(EVALS, PROJECT, "")
    record = await store.find(log.id, f"key:{key}") if log else None
    return record.event.number if record and isinstance(record.event, EvalRunKeyed) else None


async def read_run(store: Logs, number: int) -> Run:
    """Return the run `number` with its cases, or raise NotFound."""
    log = await store.find_log(EVALS, PROJECT, "")
    record = await store.find(log.id, f"run:{number}") if log else None
    if not (log and record and isinstance(saved := record.event, EvalRunSaved)):
        raise NotFound(f"There is no run {number}. `perdure test runs` lists those there are.")
    records = await store.read(log.id, record.seq - saved.cases - 1, limit=saved.cases)
    cases = (r.event.whole or r.event.counts for r in records if isinstance(r.event, EvalCaseRun))
    return replace(_summary(record, saved), cases=tuple(cases))


async def list_runs(store: Store, *, limit: int, before: int | None = None) -> list[Run]:
    """Return up to `limit` runs numbered below `before`, newest first and without their cases."""
    if (log := await store.find_log(EVALS, PROJECT, "")) is None:
        return []
    last = await _last_number(store, log.id, log.head)
    numbers = range(last if before is None else min(last, before - 1), 0, -1)[:limit]
    records = [await store.find(log.id, f"run:{number}") for number in numbers]
    return [_summary(r, r.event) for r in records if r and isinstance(r.event, EvalRunSaved)]


def _summary(record: Record, saved: EvalRunSaved) -> Run:
    return replace(saved.summary, at=as_datetime(record.at_ms), label=saved.label)


async def _last_number(store: Logs, log: str, head: int) -> int:
    for seq in range(head, 0, -1):  # only erasures and unfinished runs' usage follow it
        (record,) = await store.read(log, seq - 1, limit=1)
        if isinstance(record.event, EvalRunSaved):
            return record.event.summary.number
    return 0


def _case_event(case: CaseResult, sources: tuple[Source, ...], erased: set[str]) -> EvalCaseRun:
    def bare(attempt: Attempt) -> Attempt:
        verdicts = tuple(Verdict(v.kind, v.outcome, v.model_judged) for v in attempt.verdicts)
        return Attempt(attempt.outcome, attempt.seconds, attempt.usage, attempt.cause, verdicts)

    attempts = tuple(map(bare, case.attempts))
    counts = CaseResult(case.name, attempts, case.model_judged, place=case.place, erased=True)
    if any(source.log in erased for source in sources):
        return EvalCaseRun(counts)
    return EvalCaseRun(counts, case, sources=tuple(dict.fromkeys(sources)))
