"""Issues, checks and revokes access tokens.

Each token has a log, owned by its user, which holds a hash and never the token. A token contains
its log's id, so checking one is a single read, and erasing a user revokes their tokens.
"""

import contextlib
import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from perdure.core.event import Content, Event, stored
from perdure.core.log import KeyTaken
from perdure.errors import NotFound
from perdure.store.contract import Store
from perdure.store.tenants import join_tenant, tenant_of
from perdure.system.clock import DAY_MS, as_datetime, now_ms
from perdure.threads.inputs import checked_id

TOKEN = "token"  # the kind of log

_FORM = re.compile(r"perdure_([0-9a-f]{24})_[0-9a-f]{48}")


@dataclass(frozen=True, slots=True)
class Identity:
    """Who a request is from. An app's `authenticate` function may return one.

    Args:
        user: The user's id. A request can reach only this user's data.
        operator: Whether the user may also use the operators' routes, and decide on calls that wait
            for an operator. With a tenant, that covers only the users of that tenant.
        context: A JSON value that is stored with each of the user's messages and given to tools.
        tenant: The tenant that the user belongs to, which is stored with the user. A request that
            names another tenant for that user is refused, and one that names none gets theirs.
    """

    user: str
    operator: bool = False
    context: Any = None
    tenant: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        checked_id(self.user, "user")
        if self.tenant is not None:
            object.__setattr__(self, "tenant", checked_id(self.tenant, "tenant"))

    @property
    def project_operator(self) -> bool:
        """Whether this is an operator with no tenant, who may use the project-wide routes."""
        return self.operator and self.tenant is None


@stored("TokenIssued")
class TokenIssued(Event, frozen=True):
    """A token was created. A `browser` one came from a sign-in link, and sign-out revokes it."""

    operator: bool = False
    expires_ms: int = 0
    browser: bool = False
    user: Content[str] = ""
    label: Content[str] = ""
    digest: Content[str] = ""
    tenant: Content[str] = ""  # repeated here, so that no token outlives its user's tenant


@stored("TokenRevoked")
class TokenRevoked(Event, frozen=True):
    def key(self) -> str:
        return "revoked"


@dataclass(frozen=True, slots=True)
class TokenInfo:
    id: str
    user: str
    operator: bool
    label: str
    created: datetime
    expires: datetime | None
    tenant: str | None = None


async def issue(
    store: Store, who: Identity, *, label: str = "", days: float = 0, browser: bool = False
) -> str:
    """Create a token for `who` and return it. It never expires if `days` is 0."""
    if who.tenant is not None:
        await join_tenant(store, who.user, who.tenant)
    tenant = who.tenant or await tenant_of(store, who.user)
    log = await store.open_log(TOKEN, who.user, secrets.token_hex(8))
    token = f"perdure_{log.id}_{secrets.token_hex(24)}"
    expires_ms = now_ms() + round(days * DAY_MS) if days else 0
    issued = TokenIssued(
        operator=who.operator,
        expires_ms=expires_ms,
        browser=browser,
        user=who.user,
        label=label,
        digest=_digest(token),
        tenant=tenant or "",
    )
    await store.append(log.id, [issued])
    return token


async def check(store: Store, token: str) -> TokenIssued | None:
    """Return the event that issued `token`, or None if it is unknown, expired or revoked."""
    issued = await _read_if_valid(store, form[1]) if (form := _FORM.fullmatch(token)) else None
    return issued if issued and hmac.compare_digest(issued.digest, _digest(token)) else None


async def list_valid(store: Store, user: str | None) -> list[TokenInfo]:
    """Return the valid tokens of one user, or of all users, newest first."""
    return [
        TokenInfo(
            id=log.id,
            user=log.owner,
            operator=issued.operator,
            label=issued.label,
            created=as_datetime(log.created_ms),
            expires=as_datetime(issued.expires_ms) if issued.expires_ms else None,
            tenant=issued.tenant or await tenant_of(store, log.owner),
        )
        for log in await store.list_logs(kind=TOKEN, owner=user)
        if (issued := await _read_if_valid(store, log.id))
    ]


async def revoke(store: Store, token_or_id: str) -> None:
    log = form[1] if (form := _FORM.fullmatch(token_or_id)) else token_or_id
    if not (log.isascii() and await _read_if_valid(store, log)):
        raise NotFound("No such token is in force. `perdure token list` shows the ids.")
    with contextlib.suppress(KeyTaken):
        await store.append(log, [TokenRevoked()])


async def _read_if_valid(store: Store, log: str) -> TokenIssued | None:
    with contextlib.suppress(NotFound):
        match [record.event for record in await store.read(log, limit=2)]:
            case [TokenIssued() as issued] if not 0 < issued.expires_ms <= now_ms():
                return issued
    return None


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()  # it is random, so no slow hash is needed
