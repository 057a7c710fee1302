"""`perdure threads` and `perdure log`."""

import click
import msgspec

import perdure.agent.agent  # noqa: F401  (registers the events of every built-in component)
from perdure.agent.access import AsyncStore
from perdure.agent.history import event_row, find_thread, moment
from perdure.agent.inputs import checked_id, checked_user
from perdure.cli.options import json_option, opened, rows_of, store_option, user_option
from perdure.cli.output import local_time, note, one_line, print_json, print_table
from perdure.cli.signals import run_command
from perdure.core import events as ev
from perdure.core.event import Event, Record, Unknown
from perdure.core.usage import Usage


@click.command()
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@store_option
@user_option
@json_option
def threads(limit: int | None, store: str | None, user: str | None, as_json: bool) -> None:
    """List a user's threads, the most recently active first."""
    found = run_command(rows_of(store, lambda s: AsyncStore(s).threads(user=user, limit=limit)))
    if as_json:
        for thread in found:
            print_json({"thread": thread.id, **msgspec.to_builtins(thread)})
    elif found:
        rows = [(t.id, t.status, t.agent, local_time(t.updated), t.parent or "") for t in found]
        print_table(("THREAD", "STATUS", "AGENT", "LAST ACTIVE", "PARENT"), rows)
    else:
        note("No threads yet.")


@click.command()
@click.argument("thread")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events, until Ctrl-C.")
@store_option
@user_option
@json_option
def log(thread: str, follow: bool, store: str | None, user: str | None, as_json: bool) -> None:
    """Show a thread's timeline."""

    async def show() -> None:
        async with opened(store) as source:
            found = await find_thread(source, checked_user(user), checked_id(thread, "thread"))
            async for record in (source.follow if follow else source.scan)(found.id):
                if as_json:
                    print_json(event_row(record))
                else:
                    at = local_time(moment(record.at_ms))
                    line = f"{record.seq:>5}  {at}  {_type(record):<20} {_describe(record.event)}"
                    print(line.rstrip(), flush=True)

    run_command(show())


def _type(record: Record) -> str:
    return record.event.name if isinstance(record.event, Unknown) else record.event.type


def _describe(event: Event) -> str:
    match event:
        case ev.MessageReceived() | ev.ToolReturned():
            said = one_line(" ".join([*(f"[{file.name}]" for file in event.files), event.text]))
            return (
                f"{said}  [id {one_line(event.id)}]" if type(event) is ev.MessageReceived else said
            )
        case ev.MessageImported():
            files = [f"[{file.name}]" for file in event.files]
            calls = [f"{call.name}({call.arguments})" for call in event.calls]
            return one_line(" ".join([f"{event.name or event.role}:", *files, event.text, *calls]))
        case ev.NoteAdded():
            return one_line(event.text)
        case ev.ModelCalled():
            extra = [event.call] * bool(event.call) + [f"retry {event.retry}"] * bool(event.retry)
            return one_line(", ".join([f"#{event.ordinal} {event.model}", *extra]))
        case ev.ModelReplied():
            calls = [f"{call.name}({call.arguments})" for call in event.calls]
            return f"{one_line(' '.join([event.text, *calls]))}  [{_usage(event.usage)}]"
        case ev.TurnEnded():
            return f"{event.status}  [{_usage(event.usage)}]"
        case ev.ModelFailed() | ev.TurnFailed() | ev.SideCallAbandoned():
            return one_line(f"{event.cause}: {event.detail}", 400)
        case ev.InstructionsSet():
            return one_line(f"{event.section}: {event.text}")
        case ev.ToolsOffered():
            return one_line(", ".join(spec.name for spec in event.specs))
        case ev.ModelConfigured():
            return one_line(event.model)
        case ev.SideCallOpened():
            return one_line(event.purpose)
        case ev.PrefixCut():
            kept = event.coverage
            counts = (
                f" ({kept.in_summary}+{kept.carried} of {kept.found} identifiers)" if kept else ""
            )
            return one_line(f"{event.reason}{counts}: {event.summary}")
        case Unknown():
            return "(not known to this version)"
    fields = msgspec.to_builtins(event).items()
    return one_line(" ".join(f"{k}={v}" for k, v in fields if v and k != "sources"))


def _usage(usage: Usage) -> str:
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out, {cost}"
