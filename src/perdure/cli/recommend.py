"""`perdure recommend`: reviews usage, and shows, checks and applies the findings."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import TextIO, get_args

import click

from perdure.cli import turn_output
from perdure.cli.options import DefaultRunGroup, json_option, project_options, read_rows, with_store
from perdure.cli.output import (
    local_time,
    note,
    one_line,
    print_json,
    print_result,
    print_table,
    printable,
)
from perdure.cli.status import progress
from perdure.cli.threads import print_record
from perdure.core.log import PROJECT, THREAD
from perdure.errors import NotFound
from perdure.project.evals.cases import MAX_REPEAT
from perdure.project.project import Project
from perdure.project.recommend import (
    edits,
    eval_check,
    finding_status,
    finding_views,
    proposals,
    review,
)
from perdure.project.recommend.events import Status
from perdure.project.recommend.finding_index import read_findings
from perdure.store.contract import Store
from perdure.system.clock import DAY_MS, as_ms, now_ms
from perdure.system.concurrency import in_thread

_DATE = click.DateTime(["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S%z"])
_TO_DO = ("open", "proposed", "live")


@click.group(cls=DefaultRunGroup)
def recommend() -> None:
    """Review usage, and turn what went wrong into checked changes to the context.

    With no command, it runs a review.
    """


@recommend.command("run")
@click.option("--days", type=click.IntRange(1, 3650), metavar="N", help="Read the last N days.")
@click.option("--since", type=_DATE, metavar="DATE", help="Default: the last completed review.")
@click.option("--until", type=_DATE, metavar="DATE", help="Up to the start of that day.")
@click.option("--restart", is_flag=True, help="Give up an unfinished review.")
@json_option
@project_options
def run_(
    days: int | None,
    since: datetime | None,
    until: datetime | None,
    restart: bool,
    as_json: bool,
    project: Project,
    out: TextIO,
) -> None:
    """Run a review, or finish one that was cut short, and list its findings."""
    if days and since:
        raise click.UsageError("Give either --days or --since.")
    if any(at.year <= 1970 or at.year == 9999 for at in (since, until) if at):
        raise click.UsageError("Give a date from 1971 to 9998.")
    since_ms, until_ms = (as_ms(at) if at else None for at in (since, until))
    since_ms = (until_ms or now_ms()) - days * DAY_MS if days else since_ms
    period = review.ReviewPeriod(since_ms, until_ms) if restart or days or since or until else None

    async def run(store: Store) -> bool:
        follow = partial(turn_output.show, out=None, ready=False)
        done = await review.review(project, store, period, follow=follow)
        await proposals.propose_automatically(project, store, note)
        index = await read_findings(store)
        touched = {*done.new, *done.updated, *done.reopened, *done.resolved}
        _list(
            [finding_views.info(index, f) for f in index.ranked() if f.id in touched],
            as_json,
            out,
        )
        note(review.summary(done))
        return done.idle

    if with_store(project.store, run):
        raise click.exceptions.Exit(1)


@recommend.command("list")
@click.option("--status", type=click.Choice(get_args(Status), False), multiple=True)
@click.option("--all", "every", is_flag=True, help="Include resolved and dismissed findings.")
@json_option
@project_options
def list_(
    status: tuple[str, ...], every: bool, as_json: bool, project: Project, out: TextIO
) -> None:
    """List the findings, the highest impact first."""

    async def read(store: Store) -> list[finding_views.FindingInfo]:
        index = await finding_status.current_findings(project, store)
        wanted = (f for f in index.ranked() if every or f.status in (status or _TO_DO))
        return [finding_views.info(index, finding) for finding in wanted]

    if not (found := read_rows(project.store, read)):
        which = "" if every else f" are {' or '.join(status)}" if status else " need attention"
        note(f"No findings{which}. `perdure recommend` runs a review.")
    _list(found, as_json, out)


@recommend.command()
@click.argument("id")
@click.option("--prompt", is_flag=True, help="Only the prompt for the fix.")
@json_option
@project_options
def show(id: str, prompt: bool, as_json: bool, project: Project, out: TextIO) -> None:
    """Show a finding with its evidence, its diff and its eval results."""
    found = with_store(project.store, partial(_detail, project, id))
    text = found.prompt if prompt else _described(found)
    print_result({"prompt": text} if prompt else found, text, as_json, out)


@recommend.command()
@click.argument("id")
@click.option(
    "--repeat", type=click.IntRange(1, MAX_REPEAT), metavar="N", help="Attempts at each case."
)
@json_option
@project_options
def check(id: str, repeat: int | None, as_json: bool, project: Project, out: TextIO) -> None:
    """Run the evals without and with a finding's edits. Exit 1 unless they got no worse."""

    async def run(store: Store) -> finding_views.FindingDetail:
        with progress() as shown:
            await eval_check.check(
                project, store, id, repeat=repeat, on_progress=partial(shown, "attempts")
            )
        return await _detail(project, id, store)

    if checked := with_store(project.store, run).check:
        print_result(checked, _evals(checked), as_json, out)
    if not (checked and checked.verdict in ("better", "same")):
        raise click.exceptions.Exit(1)


@recommend.command()
@click.argument("id")
@click.option(
    "--pull-request", "--pr", is_flag=True, help="Push the branch, and open one on GitHub."
)
@click.option("--dry-run", is_flag=True, help="Show the diff, and stop.")
@json_option
@project_options
def apply(
    id: str, pull_request: bool, dry_run: bool, as_json: bool, project: Project, out: TextIO
) -> None:
    """Show a finding's diff, and commit it on a new branch. The working tree stays as it is."""

    async def run(store: Store) -> None:
        finding = finding_status.require_edits(
            (await finding_status.current_findings(project, store)).find(id)
        )
        diff, made = edits.diff_as_suggested(finding.edits), None
        if finding.status == "open":
            diff = edits.diff(
                *(await in_thread(partial(proposals.apply_to_base, project, finding)))[1:]
            )
        if not as_json:
            print(printable("\n".join(diff.values())), file=out, flush=True)
        if not finding.current_check:
            note(f"It has no current check. `perdure recommend check {finding.id}` makes one.")
        elif finding.current_check.verdict == "worse":
            note("Warning: these edits made the evals worse.")
        if not dry_run:
            made = await proposals.propose(
                project, store, id, pull_request=pull_request, expected_edits_seq=finding.edits_seq
            )
            note(f"It is commit {made.commit[:12]} on the branch {made.branch}. {made.url}".strip())
        if as_json:
            where = {"branch": made.branch, "commit": made.commit} if made else {}
            url = (made and made.url) or None
            print_json({"id": finding.id, "diff": diff, **where, "pull_request": url}, out)

    with_store(project.store, run)


@recommend.command()
@click.argument("id")
@project_options
def dismiss(id: str, project: Project, out: TextIO) -> None:
    """Dismiss a finding permanently. No later review reopens it."""
    finding = with_store(project.store, lambda store: finding_status.dismiss(store, id))
    note(f"Dismissed {finding.id}.")


@recommend.command()
@click.argument("number", type=click.IntRange(1), required=False)
@json_option
@project_options
def reviews(number: int | None, as_json: bool, project: Project, out: TextIO) -> None:
    """List the reviews, or show the reviewer's timeline in one."""

    async def timeline(store: Store, number: int) -> None:
        if not (log := await store.find_log(THREAD, PROJECT, review.thread_of(number))):
            if number not in (await read_findings(store)).reviews:
                raise NotFound(
                    f"There is no review {number}. `perdure recommend reviews` lists them."
                )
            raise NotFound(f"Review {number} called no model, or what it read has been erased.")
        async for record in store.scan(log.id):
            print_record(record, as_json, out)

    if number:
        return with_store(project.store, partial(timeline, number=number))
    found = with_store(project.store, finding_views.reviews)
    if not as_json:
        rows = [(local_time(r.since), local_time(r.until), r.model, r.summary) for r in found]
        return print_table(("FROM", "TO", "MODEL", "OUTCOME"), rows, out)
    for one in found:
        print_json(one, out)
    return None


async def _detail(project: Project, id: str, store: Store) -> finding_views.FindingDetail:
    return await finding_views.detail(
        project, store, await finding_status.current_findings(project, store), id
    )


def _list(found: Sequence[finding_views.FindingInfo], as_json: bool, out: TextIO) -> None:
    if as_json:
        for one in found:
            print_json(one, out)
    elif found:
        rows = [
            (
                f.id,
                f.status,
                str(f.impact),
                f.evals or "",
                one_line(f.file, 40),
                one_line(f.title, 70),
            )
            for f in found
        ]
        print_table(("ID", "STATUS", "IMPACT", "EVALS", "FILE", "TITLE"), rows, out)


def _described(found: finding_views.FindingDetail) -> str:
    facts = (
        f"{found.id}, {found.status}. Impact {found.impact}, occurrences {found.occurrences}. "
        f"From review {found.review}, by {found.model}.\n{found.file}: {found.subject}"
    )
    cited = [
        f"- {one.kind} by {one.user}{f' in thread {one.thread}' if one.thread else ''}, "
        f"{local_time(one.at)}\n    " + one.text.replace("\n", "\n    ")
        for one in found.evidence
    ]
    unchecked = "The cases have changed since the last check." if found.cases_changed else ""
    sections = {
        "Summary": found.summary,
        "Root cause": found.root_cause,
        "Action": found.action,
        "Guidance": found.guidance,
        "Evidence": "\n".join(cited),
        "Edits": "\n".join(filter(None, [*found.diff.values(), found.problem])),
        "Evals": _evals(found.check) if found.check else unchecked,
        "Proposed": found.pull_request or found.branch,
    }
    parts = (f"{name}\n{text}" for name, text in sections.items() if text)
    return "\n\n".join([f"{found.title}\n{facts}", *parts])


def _evals(checked: finding_views.Checked) -> str:
    lines = [
        f"{checked.verdict.capitalize()}: {checked.before_score} without the edits "
        f"(run {checked.before}), {checked.after_score} with them (run {checked.after}).",
        *(f"  regressed: {name}" for name in checked.regressed),
        *(f"  fixed: {name}" for name in checked.fixed),
    ]
    if checked.model_judged:
        lines.append("Some checks are model-judged.")
    if checked.context_changed:
        lines.append("The context has changed since.")
    return "\n".join(lines)
