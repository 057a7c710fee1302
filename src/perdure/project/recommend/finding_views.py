"""Presents findings and reviews for the command line, the API and the pages."""

from datetime import datetime
from functools import partial
from typing import Literal, cast

from msgspec import Struct
from msgspec.structs import asdict

from perdure.core import events as core
from perdure.core.event import ERASED
from perdure.core.log import PROJECT, THREAD
from perdure.core.usage import Usage
from perdure.errors import InputError
from perdure.project.deployment import revisions
from perdure.project.evals import results
from perdure.project.project import Project
from perdure.project.recommend import edits, prompts, proposals
from perdure.project.recommend.events import Diagnosis, Edit, Kind, Status, Verdict
from perdure.project.recommend.finding_index import (
    Finding,
    FindingIndex,
    ReviewRecord,
    read_findings,
)
from perdure.project.recommend.review import summary, thread_of
from perdure.store.contract import Store
from perdure.system.clock import as_datetime
from perdure.system.concurrency import in_thread

_ERASED = Diagnosis(*[ERASED] * 6)

ReviewStatus = Literal["running", "completed", "failed", "interrupted", "abandoned"]


class FindingInfo(Struct, frozen=True, kw_only=True):
    """A finding in a list. `review` is the last review that reported it, and `model` wrote it."""

    id: str
    status: Status
    impact: int
    occurrences: int
    file: str
    subject: str
    title: str
    has_edits: bool
    evals: Verdict | None
    branch: str | None
    pull_request: str | None
    review: int
    model: str
    created: datetime


class Cited(Struct, frozen=True):
    """A piece of evidence. A rule has no thread."""

    ref: str
    kind: Kind
    at: datetime
    user: str
    thread: str | None
    text: str


class Checked(Struct, frozen=True):
    """The result of checking a finding's edits. `before` and `after` are numbers of eval runs."""

    verdict: Verdict
    before: int
    after: int
    before_score: str
    after_score: str
    regressed: tuple[str, ...]
    fixed: tuple[str, ...]
    model_judged: bool  # a model judged at least one case
    context_changed: bool  # the context has changed since the check


class FindingDetail(FindingInfo, frozen=True, kw_only=True):
    """A finding in full.

    `diff` is by file. `problem` says why the edits do not apply, and `version` identifies them.
    `cases_changed` says that the eval cases have changed since its last check, which is then void.
    `committed` is a commit that has the edits of an open finding, as after a rollback.
    `lacks_pull_request` says that one was asked for with its branch, and has not been opened.
    """

    summary: str
    root_cause: str
    action: str
    guidance: str
    prompt: str
    edits: tuple[Edit, ...]
    version: int
    diff: dict[str, str]
    problem: str | None
    check: Checked | None
    evidence: list[Cited]
    cases_changed: bool = False
    committed: str | None = None
    lacks_pull_request: bool = False


class ReviewInfo(Struct, frozen=True, kw_only=True):
    """A review. `covered` holds the references of the feedback that the reviewer read.

    One that has "failed" or is "interrupted" goes on with the next review. An "abandoned" one was
    replaced by a later one.
    """

    number: int
    started: datetime
    since: datetime
    until: datetime
    completed: bool
    status: ReviewStatus
    summary: str = ""
    model: str = ""
    usage: Usage = Usage()
    covered: tuple[str, ...] = ()


def info(index: FindingIndex, finding: Finding) -> FindingInfo:
    """Return the list entry for `finding`, which is one of those in `index`."""
    diagnosis, made = finding.diagnosis or _ERASED, finding.current_proposal
    done = index.reviews[finding.last_review_number].completed
    return FindingInfo(
        id=finding.id,
        status=finding.status,
        impact=finding.impact,
        occurrences=finding.occurrences,
        file=diagnosis.file,
        subject=diagnosis.subject,
        title=diagnosis.title,
        has_edits=bool(finding.edits),
        evals=finding.current_check.verdict if finding.current_check else None,
        branch=made.branch if made and finding.status != "open" else None,
        pull_request=(made and made.url) or None,
        review=finding.last_review_number,
        model=done.model if done else "",
        created=as_datetime(finding.created_ms),
    )


async def detail(project: Project, store: Store, index: FindingIndex, id: str) -> FindingDetail:
    """Return the finding `id` in full, with its edits shown against the running context."""
    finding, context = index.find(id), await revisions.running(project, store)
    diagnosis, problem = finding.diagnosis or _ERASED, None
    diff, awaited = edits.diff_as_suggested(finding.edits), finding.status in ("open", "proposed")
    try:
        if finding.edits and awaited:
            after = await in_thread(partial(edits.apply, project._layout, finding.edits, context))
            diff = await in_thread(partial(edits.diff, context, after))
    except InputError as error:
        problem = str(error)
    committed = None
    if finding.edits and finding.status == "open":
        committed = await in_thread(partial(proposals.commit_with_edits, project, finding))
    return FindingDetail(
        **asdict(info(index, finding)),
        summary=diagnosis.summary,
        root_cause=diagnosis.root_cause,
        action=diagnosis.action,
        guidance=diagnosis.guidance,
        prompt=_prompt(diagnosis, diff) if finding.diagnosis else "",
        edits=finding.edits,
        version=finding.edits_seq,
        diff=diff,
        problem=problem,
        cases_changed=finding.cases_changed,
        committed=committed,
        lacks_pull_request=finding.lacks_pull_request,
        check=await _checked(store, finding, context.version if awaited else None),
        evidence=[
            Cited(
                one.ref, one.kind, as_datetime(one.noted_ms), one.user, one.thread or None, one.text
            )
            for one in sorted(finding.evidence.values(), key=lambda one: -one.noted_ms)
        ],
    )


async def reviews(store: Store, *, running_here: bool = False) -> list[ReviewInfo]:
    """Return the reviews, oldest first. `running_here` says that this process is running one."""
    index, found = await read_findings(store), []
    for number, review in index.reviews.items():
        if review.completed:
            found.append(_review_info(review, "completed", summary(review.completed)))
        elif review is index.unfinished:
            found.append(_review_info(review, *await _progress(store, number, running_here)))
        else:
            said = f"Review {number} did not finish, and a later one took its place."
            found.append(_review_info(review, "abandoned", said))
    return found


async def _progress(store: Store, number: int, running_here: bool) -> tuple[ReviewStatus, str]:
    """Return how the unfinished review stands, by its reviewer's thread, and a summary of that."""
    log = await store.find_log(THREAD, PROJECT, thread_of(number))
    if running_here or (log and log.leased):
        return "running", f"Review {number} is running."
    goes_on = "The next review goes on from there."
    if log and log.status == "failed":
        *_, last = await store.find_all(log.id, [core.TurnFailed.type])
        cause = cast(core.TurnFailed, last.event).detail.rstrip(".")
        return "failed", f"Review {number} failed: {cause}. {goes_on}"
    return "interrupted", f"Review {number} was interrupted. {goes_on}"


def _review_info(review: ReviewRecord, status: ReviewStatus, said: str) -> ReviewInfo:
    period, done = review.started, review.completed
    return ReviewInfo(
        number=period.number,
        started=as_datetime(review.at_ms),
        since=as_datetime(period.since_ms),
        until=as_datetime(period.until_ms),
        completed=done is not None,
        status=status,
        summary=said,
        model=done.model if done else "",
        usage=done.usage if done else Usage(),
        covered=done.covered if done else (),
    )


def _prompt(diagnosis: Diagnosis, diff: dict[str, str]) -> str:
    parts = [prompts.FIX.format(**asdict(diagnosis)), diagnosis.guidance]
    suggested = ["A suggested change:", *diff.values()] if diff else []
    return "\n\n".join(filter(None, [*parts, *suggested, prompts.FIX_END]))


async def _checked(store: Store, finding: Finding, context: str | None) -> Checked | None:
    if (check := finding.current_check) is None:
        return None
    before, after = [await results.read_run(store, run) for run in (check.before, check.after)]
    both = results.compare(before, after)
    return Checked(
        verdict=check.verdict,
        before=check.before,
        after=check.after,
        before_score=before.score,
        after_score=after.score,
        regressed=both.regressed,
        fixed=both.fixed,
        model_judged=any(pair.model_judged for pair in both.pairs),
        context_changed=context not in (None, before.context),
    )
