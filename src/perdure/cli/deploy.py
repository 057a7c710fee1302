"""`perdure deploy`: uploads a project's context to a store or a server, or restores a revision."""

import contextlib
import io
import os
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import click
import msgspec

from perdure.cli.options import input_errors_as_failures, json_option, opened_store, store_option
from perdure.cli.output import local_time, note, one_line, print_json, printable
from perdure.cli.signals import run_command
from perdure.errors import ConfigError, NotFound, PerdureError
from perdure.models.providers import is_http, is_secure
from perdure.models.proxy import proxy_for
from perdure.project.deployment import revisions
from perdure.project.deployment.revisions import Outcome, RevisionHistory, Status, read_revisions
from perdure.project.project import Project
from perdure.store.contract import Store
from perdure.store.location import load_environment, locate, project_root

TIMEOUT_S = 300

T = TypeVar("T")


@click.command()
@click.option("--url", metavar="URL", help="A server. PERDURE_TOKEN holds an operator's token.")
@click.option("--dry-run", is_flag=True, help="Check it and show what would change, and stop.")
@click.option("--status", is_flag=True, help="Show what runs, and any refusal.")
@click.option("--restore", type=click.IntRange(1), metavar="N", help="Go back to revision N.")
@store_option
@json_option
def deploy(
    url: str | None,
    dry_run: bool,
    status: bool,
    restore: int | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Make the folder's rules, prompt, context/ and skills the ones that servers run on.

    They go to the server at --url, or else into the store. Code and perdure.toml are not deployed.
    """
    if status and (dry_run or restore):
        raise click.UsageError("--status changes nothing. Leave out --dry-run and --restore.")
    if url is not None and store is not None:
        raise click.UsageError("A server has its own store. Give --url or --store.")
    target = _StoreTarget(store) if url is None else _ServerTarget(url)
    if status:
        found = run_command(target.status())
        if as_json:
            print_json(found)
        else:
            _show_status(found)
        return
    with input_errors_as_failures():
        outcome = run_command(
            target.restore(restore, dry_run) if restore else target.upload(dry_run)
        )
    if as_json:
        print_json(outcome)
    else:
        _show_outcome(outcome, dry_run)
    note("Code and perdure.toml are not deployed. Those need a restart of the server.")


class _StoreTarget:
    """Deploys straight into a store."""

    def __init__(self, store: str | None) -> None:
        self._project = Project()
        self._location = self._project.store if store is None else locate(store)

    async def status(self) -> Status:
        history = RevisionHistory()
        with contextlib.suppress(NotFound):
            async with opened_store(self._location) as store:
                history = await read_revisions(store)
        return history.status(self._project)

    async def upload(self, dry_run: bool) -> Outcome:
        async with self._store() as store:
            files = self._project._layout.read().files
            return await revisions.upload(self._project, store, files, dry_run=dry_run)

    async def restore(self, number: int, dry_run: bool) -> Outcome:
        async with self._store() as store:
            return await revisions.restore(self._project, store, number, dry_run=dry_run)

    @contextlib.asynccontextmanager
    async def _store(self) -> AsyncIterator[Store]:
        revisions.require_uploads(self._project)
        async with opened_store(self._location, create=True) as store:
            yield store


class _ServerTarget:
    """Deploys through a running server's operator API."""

    def __init__(self, url: str) -> None:
        if not is_http(url) or any(sign in url for sign in "@?#"):
            raise click.UsageError("Write --url as https://HOST, with no password and no query.")
        if root := project_root():
            load_environment(root)
        self._url, self._token = url.rstrip("/"), os.environ.get("PERDURE_TOKEN", "").strip()
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise ConfigError(
                "PERDURE_TOKEN does not hold a token. `perdure token create --operator`, on the "
                "server, makes one."
            )
        if not is_secure(url):
            note("The token travels unencrypted. Use https.")

    async def status(self) -> Status:
        return await self._ask("GET", "", Status)

    async def upload(self, dry_run: bool) -> Outcome:
        files = dict(Project()._layout.read().files)
        return await self._ask("PUT", "", Outcome, files=files, dry_run=dry_run)

    async def restore(self, number: int, dry_run: bool) -> Outcome:
        return await self._ask("POST", f"/revisions/{number}/restore", Outcome, dry_run=dry_run)

    async def _ask(self, method: str, path: str, kind: type[T], **body: Any) -> T:
        import aiohttp

        url = f"{self._url}/api/operator/context{path}"
        try:
            async with aiohttp.request(
                method,
                url,
                data=io.BytesIO(msgspec.json.encode(body)) if body else None,
                headers={
                    "authorization": f"Bearer {self._token}",
                    "content-type": "application/json",
                },
                allow_redirects=False,
                proxy=proxy_for(url),
                timeout=aiohttp.ClientTimeout(total=TIMEOUT_S, connect=30),
            ) as response:
                data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise PerdureError(
                f"{self._url} did not answer ({type(error).__name__}). Check the address, and run "
                "this again: the same files make no second revision."
            ) from None
        try:
            if response.status == 200:
                return msgspec.json.decode(data, type=kind)
            said = one_line(msgspec.json.decode(data)["message"], 2000)
        except (msgspec.DecodeError, KeyError, TypeError, AttributeError):
            said = "That is not a Perdure server's answer. Check --url, and any proxy in between."
        if response.status in (401, 403):
            said = f"{said} PERDURE_TOKEN must hold an operator's token of that server."
        if response.status == 413:
            said = f"{said} Raise upload_mb under [server] in its perdure.toml."
        raise PerdureError(f"The server answered {response.status}. {said}")


def _show_outcome(outcome: Outcome, dry_run: bool) -> None:
    for path, how in outcome.changes.listed():
        print(printable(f"{how:8}{path}"))
    running = f"Revision {outcome.running.number}" if outcome.running else "The server's folder"
    if not outcome.changes:
        print(f"Nothing has changed. {running} goes on running.")
    elif dry_run:
        print(f"Nothing was deployed. {running} goes on running.")
    else:
        print(f"{running} runs from the next turn on.")


def _show_status(status: Status) -> None:
    if status.branch:
        lines = [f"It follows the branch {status.branch}."]
    elif status.takes_uploads:
        lines = ["It takes uploads."]
    else:
        lines = ["There is no [deploy] in perdure.toml."]
    if last := status.running:
        lines += [f"Revision {last.number} runs since {local_time(last.at)}, from {last.origin()}."]
        lines += [f"  {how:8}{path}" for path, how in last.changes.listed()]
    else:
        lines += ["No revision runs, so each turn reads the folder."]
    if refusal := status.refusal:
        lines += [f"{refusal.subject()} was refused at {local_time(refusal.at)}: {refusal.problem}"]
    if trouble := status.trouble:
        lines += [
            f"The branch is out of reach since {local_time(trouble.since)}: {trouble.problem}"
        ]
    print(printable("\n".join(lines)))
