"""Keeps each finding in step with the running context, git, ratings and the eval cases."""

import contextlib
from collections.abc import Collection
from functools import partial
from typing import cast

from perdure.components.feedback import FeedbackGiven, Rating
from perdure.core.event import Event
from perdure.core.log import Logs
from perdure.errors import ConfigError, Conflict, NotFound
from perdure.project.deployment import revisions
from perdure.project.deployment.git import GitError, Repository
from perdure.project.evals import results
from perdure.project.evals.cases import read_cases
from perdure.project.project import Project
from perdure.project.recommend import edits
from perdure.project.recommend.events import EvidenceWithdrawn, FindingMoved, Status
from perdure.project.recommend.finding_index import (
    Finding,
    FindingIndex,
    read_findings,
    update_findings,
)
from perdure.system.clock import as_ms, now_ms
from perdure.system.concurrency import in_thread

_RATINGS = {"complaint": "down", "praise": "up"}


async def current_findings(project: Project, logs: Logs) -> FindingIndex:
    """Return `project`'s findings, after recording what has happened outside their log."""
    index = await _follow_ratings(logs, await read_findings(logs))
    return await _follow_cases(project, logs, await _follow_context(project, logs, index))


async def _follow_ratings(logs: Logs, seen: FindingIndex) -> FindingIndex:
    """Record which of the cited ratings their users have taken back."""
    ratings: dict[str, dict[int, Rating | None]] = {}  # by thread, and by turn
    withdrawn = []
    for finding in seen.findings.values():
        for one in finding.evidence.values() if finding.status != "dismissed" else ():
            if one.kind in _RATINGS and one.sources:
                thread, cited = one.sources[0].log, _RATINGS[one.kind]
                if thread not in ratings:
                    ratings[thread] = await _latest_ratings(logs, thread)
                if ratings[thread].get(one.turn, cited) != cited:
                    withdrawn.append(EvidenceWithdrawn(finding.id, one.ref))
    if not withdrawn:
        return seen
    return await update_findings(
        logs,
        lambda now: [one for one in withdrawn if one.ref in now.findings[one.finding].evidence],
    )


async def _latest_ratings(logs: Logs, thread: str) -> dict[int, Rating | None]:
    try:
        records = await logs.find_all(thread, [FeedbackGiven.type])
    except NotFound:  # the thread was deleted, and what was made from it stays
        return {}
    given = (cast(FeedbackGiven, record.event) for record in records)
    return {one.turn: one.rating for one in given}


async def _follow_cases(project: Project, logs: Logs, seen: FindingIndex) -> FindingIndex:
    """Mark the findings that await adoption, and were checked on other cases than there are now."""
    checks = [f.current_check for f in seen.findings.values() if f.status in ("open", "proposed")]
    if not any(checks):
        return seen
    try:
        now = {
            case.name: case.fingerprint for case in await in_thread(partial(read_cases, project))
        }
    except ConfigError:  # they could be read when they were run, so they have changed
        now = {}
    index = seen.writable()
    for check in filter(None, checks):
        ran = (await results.read_run(logs, check.before)).cases
        # The fingerprint of an erased case is gone, so only its name is compared.
        then = {case.name: case.fingerprint or now.get(case.name) for case in ran}
        index.findings[check.finding].cases_changed = then != now
    return index


async def _follow_context(project: Project, logs: Logs, seen: FindingIndex) -> FindingIndex:
    """Record any merge, revert or deleted branch."""
    followed = [
        finding
        for finding in seen.findings.values()
        # Once its edits are erased, its branch is all that there is to go by.
        if finding.status == "proposed" or (finding.edits and finding.status in ("open", "live"))
    ]
    if not followed:
        return seen
    context, repository = await revisions.running(project, logs), Repository(project)
    moves: list[Event] = []
    for finding in followed:
        held = await in_thread(partial(edits.are_applied, finding.edits, context))
        status = (
            "live" if held else await in_thread(partial(_status_without_edits, finding, repository))
        )
        if status != finding.status:
            paths = {edit.file for edit in finding.edits}
            fixed_ms = finding.fixed_at(await changed_ms(project, logs, paths)) if held else 0
            moves.append(FindingMoved(finding.id, status, fixed_ms))
    # If the log has grown meanwhile, its writer had a newer view, so nothing is recorded.
    return (
        await update_findings(logs, lambda now: moves if now.head == seen.head else [])
        if moves
        else seen
    )


def _status_without_edits(finding: Finding, repository: Repository) -> Status:
    """Return the status of a finding whose edits the running context does not have."""
    proposal = finding.current_proposal
    if proposal is None or finding.status == "open":
        return "open"
    with contextlib.suppress(GitError):
        if proposal.clone == repository.clone_id():
            if finding.status == "live" and repository.descends(repository.base(), proposal.commit):
                return "open"  # merged and then undone, so merging its branch again does nothing
            awaited = finding.status == "proposed" and proposal.url
            return "proposed" if awaited or repository.branch_tip(proposal.branch) else "open"
    return "proposed" if finding.status == "proposed" else "open"  # only its clone can tell


async def changed_ms(project: Project, logs: Logs, paths: Collection[str]) -> int:
    """Return when any of the files at `paths` last changed in the running context."""
    history = await revisions.read_revisions(logs)
    for revision in reversed(history.revisions) if revisions.revision_loader(project) else ():
        if any(path in paths for path, _ in revision.changes.listed()):
            return as_ms(revision.at)

    def on_disk() -> int:
        try:
            return max((project.root / path).stat().st_mtime_ns for path in paths) // 1_000_000
        except OSError:
            return now_ms()

    return min(await in_thread(on_disk), now_ms())


async def dismiss(logs: Logs, id: str) -> Finding:
    """Dismiss the finding `id` for good, and return it."""

    def decide(index: FindingIndex) -> list[Event]:
        finding = index.find(id)
        return [] if finding.status == "dismissed" else [FindingMoved(finding.id, "dismissed")]

    return (await update_findings(logs, decide)).find(id)


def require_edits(finding: Finding) -> Finding:
    """Return `finding`, or raise Conflict unless it has edits that are still to be adopted."""
    if finding.status not in ("open", "proposed"):
        raise Conflict(f"The finding {finding.id} is {finding.status}, so it has nothing to adopt.")
    if not finding.edits:
        cause = "has no edits" if finding.diagnosis else "rested on words that have been erased"
        remedy = "Make the fix from its prompt" if finding.diagnosis else "Run a review again"
        raise Conflict(f"The finding {finding.id} {cause}. {remedy}.")
    return finding
