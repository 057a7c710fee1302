"""Opens pull requests through GitHub's REST API.

A branch gets only one. Every attempt first looks for it, and GitHub itself refuses a second open
one, so neither a crash, a lost answer nor another process makes two.
"""

import asyncio
import os
import re
import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from perdure.core.text import clean, clip, one_line
from perdure.errors import ConfigError, PerdureError
from perdure.models.providers import is_secure
from perdure.models.proxy import proxy_for
from perdure.project.deployment.git import Repository
from perdure.project.deployment.settings import deploy_settings, is_name
from perdure.project.project import Project
from perdure.system.concurrency import in_thread

if TYPE_CHECKING:
    from aiohttp import ClientSession

API_URL = "https://api.github.com"
API_VERSION = "2022-11-28"
TITLE_CHARS = 256
BODY_CHARS = 65_536
TIMEOUT_S = 30
TRIES = 3
BACKOFF_S = 1.0
MAX_WAIT_S = 10  # a rate limit that lasts longer is an error

_REPOSITORY = r"[\w-][\w.-]*/(?!\.+$)[\w.-]+"
_REMOTE = re.compile(
    rf"(?:\w+://)?(?:[^@/]+@)?(?P<host>[\w.-]+)(?::\d+/|[:/])(?P<name>{_REPOSITORY}?)(?:\.git)?/?"
)
_FIXES = {
    401: "Set GITHUB_TOKEN to a token that has not expired.",
    403: "Give the token write access to the repository's pull requests.",
    404: "Check [github] repository, and that the token has access to it.",
}

T = TypeVar("T")


class GitHubError(PerdureError):
    """A request to GitHub failed. If `wait_s` is set, it may succeed after that many seconds."""

    def __init__(self, message: str, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.wait_s = wait_s


@dataclass(frozen=True, kw_only=True)
class _Settings:
    repository: str | None = None
    base: str | None = None
    api_url: str | None = None
    enabled: bool = True

    def __post_init__(self) -> None:
        if self.repository is not None and not re.fullmatch(_REPOSITORY, str(self.repository)):
            raise ConfigError('write repository as "owner/name"')
        if self.base is not None and not is_name(self.base):
            raise ConfigError(f'base is {self.base!r}, and must be a name such as "main"')
        url = str(self.api_url or API_URL)
        if not is_secure(url) or "@" in urlsplit(url).netloc:
            raise ConfigError('write api_url as "https://HOST/api/v3", with no password in it')


class _Repo(Struct):
    full_name: str
    default_branch: str


class _Head(Struct):
    ref: str


class _Pull(Struct):
    html_url: str
    state: str
    head: _Head


def configured(project: Project) -> bool:
    """Return whether `project` has a [github] table. Raise ConfigError if that table is wrong."""
    table = project._on("github")
    return bool(table and table.build(_Settings))


async def open_pull_request(project: Project, branch: str, title: str, body: str) -> str:
    """Push `branch`, open a pull request with `title` and `body`, and return its URL.

    If the branch already has one, even a closed one, that one's URL is returned.
    """
    import aiohttp

    settings, repository = project._settings.table("github").build(_Settings), Repository(project)
    name = settings.repository or _repository_name(await in_thread(repository.remote_url), settings)
    if not re.fullmatch(r"[!-~]+", token := os.environ.get("GITHUB_TOKEN", "").strip()):
        raise ConfigError(
            "GITHUB_TOKEN does not hold a token. Put one in .env that may write pull requests."
        )
    deploy = deploy_settings(project)
    base = settings.base or (deploy and deploy.branch) or await in_thread(repository.checked_out)
    wanted = {
        "title": one_line(clean(title), TITLE_CHARS) or branch,
        "body": clip(clean(body), BODY_CHARS),
        "head": branch,
    }
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_S)
    async with aiohttp.ClientSession(timeout=timeout) as session:
        api = _Api(session, (settings.api_url or API_URL).rstrip("/"), token)

        async def attempt() -> str:
            # A repository that has moved answers under its new owner, whom the search must name.
            repo = await api.call("GET", name, _Repo)
            # Before the push, which would bring back a branch that was merged and deleted.
            if url := await api.existing(repo, branch):
                return url
            await in_thread(partial(repository.push, branch))
            return await api.create(repo, wanted | {"base": base or repo.default_branch})

        for tried in range(TRIES - 1):
            try:
                return await attempt()
            except GitHubError as error:
                if error.wait_s is None or error.wait_s > MAX_WAIT_S:
                    raise
                await asyncio.sleep(max(error.wait_s, BACKOFF_S * 2**tried))
        return await attempt()


def _repository_name(remote_url: str, settings: _Settings) -> str:
    found = _REMOTE.fullmatch(remote_url)
    # The host may be an alias from ssh's own settings, such as github.com-work.
    if found and (settings.api_url or "github.com" in found["host"].lower()):
        return found["name"]
    raise ConfigError(
        f"The remote {remote_url} names no repository on github.com. Under [github], set "
        'repository = "owner/name", and for GitHub Enterprise api_url.'
    )


@dataclass(frozen=True, repr=False)
class _Api:
    session: "ClientSession"
    url: str
    token: str

    async def existing(self, repo: _Repo, branch: str) -> str | None:
        """Return the URL of the branch's open pull request, or else of its newest, if any."""
        head = f"{repo.full_name.partition('/')[0]}:{branch}"
        query = {"head": head, "state": "all", "per_page": "100"}
        listed = await self.call("GET", f"{repo.full_name}/pulls", list[_Pull], params=query)
        own = sorted((p for p in listed if p.head.ref == branch), key=lambda p: p.state != "open")
        return own[0].html_url if own else None

    async def create(self, repo: _Repo, wanted: dict[str, str]) -> str:
        try:
            return (await self.call("POST", f"{repo.full_name}/pulls", _Pull, json=wanted)).html_url
        except GitHubError as error:
            if "already exists" not in str(error):
                raise
            if url := await self.existing(repo, wanted["head"]):
                return url
            raise GitHubError(str(error), 0) from None  # GitHub's list is out of date, so retry

    async def call(self, method: str, path: str, kind: type[T], **request: Any) -> T:
        import aiohttp

        headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {self.token}",
            "User-Agent": "perdure",
            "X-GitHub-Api-Version": API_VERSION,
        }
        url = f"{self.url}/repos/{path}"
        try:
            async with self.session.request(
                method, url, headers=headers, proxy=proxy_for(url), **request
            ) as response:
                data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = type(error).__name__  # its text may hold a proxy's password
            raise GitHubError(f"{self.url} did not answer ({cause}). Try again.", 0) from None
        if response.status >= 300:
            said = one_line(_error_message(data).replace(self.token, "[token]"), 500)
            raise _refusal(response.status, said, response.headers)
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError:
            raise GitHubError(f"{self.url} is not GitHub's API. Check [github] api_url.") from None


def _error_message(data: bytes) -> str:
    try:
        body = msgspec.json.decode(data)
        details = [
            e if isinstance(e, str) else e.get("message") or f"{e.get('field')} is {e.get('code')}"
            for e in body.get("errors", ())
        ]
        return ": ".join([body["message"], *details]).rstrip(".")
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError):
        return "no reason given"


def _refusal(status: int, said: str, headers: Any) -> GitHubError:
    after, reset = headers.get("retry-after", ""), headers.get("x-ratelimit-reset", "")
    spent = headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal()
    if status == 429 or (status == 403 and (after or spent or "rate limit" in said.lower())):
        wait_s = int(after) if after.isdecimal() else int(reset) - time.time() if spent else 60
        again = f"Try again in {max(1, wait_s):.0f} s."
        return GitHubError(f"GitHub's rate limit is reached. {again}", max(0, wait_s))
    message = f"GitHub answered {status}: {said}. {_FIXES.get(status, '')}".strip()
    return GitHubError(message, 0 if status >= 500 else None)
