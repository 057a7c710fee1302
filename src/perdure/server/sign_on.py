"""The settings of single sign-on, and the rules that turn a provider's claims into an identity."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from perdure.core.text import needs_extra, one_line
from perdure.documents.settings import SettingsTable
from perdure.errors import ConfigError, InputError
from perdure.models.providers import is_secure
from perdure.server.tokens import Identity

ANY_DOMAIN = "*"
MAX_HOURS = 24 * 365
MAX_NAME_CHARS = 200

_GOOGLE = "https://accounts.google.com"

Claims = Mapping[str, Any]
ClaimRule = Mapping[str, str | bool | Sequence[str]]


class NotAdmitted(Exception):
    """The provider has vouched for someone whom the settings do not let in. They may read why."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SignOn:
    """Single sign-on with an OpenID Connect provider. Needs the extra `sso`.

    Register `/sign-in/callback` on this server as the client's redirect URI.

    Args:
        issuer: The provider's issuer, exactly as its tokens name it.
        client_id: The id that the provider gave this app.
        client_secret: Its secret, if it has one. The default is PERDURE_SIGN_ON_SECRET.
        domains: The domains whose verified email addresses may sign in. ["*"] admits everyone whom
            the provider does.
        operators: The claims that make a user an operator, as in {"groups": "support"}. Any one of
            them is enough. With a tenant, the user is an operator of that tenant alone.
        tenant_claim: The claim that names the user's tenant. A user who lacks it is refused.
        project_operators: The claims that make a user an operator with no tenant.
        scopes: The scopes to ask for, besides "openid".
        session_hours: How long a browser stays signed in.
        name: What the sign-in page calls the provider.
    """

    issuer: str
    client_id: str
    client_secret: str = field(
        default_factory=lambda: os.getenv("PERDURE_SIGN_ON_SECRET", ""), repr=False
    )
    domains: Sequence[str] = ()
    operators: ClaimRule = field(default_factory=dict)
    tenant_claim: str | None = None
    project_operators: ClaimRule = field(default_factory=dict)
    scopes: Sequence[str] = ("email", "profile")
    session_hours: float = 12
    name: str = "single sign-on"

    def __post_init__(self) -> None:
        if find_spec("authlib") is None:
            raise ConfigError(needs_extra("Single sign-on", "sso"))
        if not is_secure(self.issuer) or any(mark in self.issuer for mark in "@?#"):
            raise ConfigError("issuer must be an https:// address, or an http:// one on loopback.")
        for setting in ("client_id", "name", "tenant_claim"):
            value = getattr(self, setting)
            if not (_are_texts([value]) or (setting == "tenant_claim" and value is None)):
                raise ConfigError(f"{setting} must be text, and not be empty.")
        if not isinstance(self.client_secret, str):
            raise ConfigError("client_secret must be text.")
        if not (self.domains and _are_texts(self.domains)):
            raise ConfigError(
                'domains must list who may sign in, as in ["example.com"]. Use ["*"] to admit '
                "everyone who has an account with the provider."
            )
        if not _are_texts(self.scopes):
            raise ConfigError('scopes must be a list, as in ["email", "profile", "groups"].')
        for setting in ("operators", "project_operators"):
            rule = getattr(self, setting)
            if not isinstance(rule, Mapping) or not all(
                value is True or _are_texts(_as_list(value)) for value in rule.values()
            ):
                raise ConfigError(
                    f'{setting} must map claims to values, as in {{"groups": "ops"}}.'
                )
        hours = self.session_hours
        if type(hours) not in (int, float) or not 0 < hours <= MAX_HOURS:
            raise ConfigError(f"session_hours must be a number above 0, and up to {MAX_HOURS:,}.")
        domains = tuple(domain.strip().lstrip("@").lower() for domain in self.domains)
        object.__setattr__(self, "domains", domains)


def sign_on_from_settings(settings: SettingsTable, **given: Any) -> SignOn | None:
    """Return the sign-on that [sign_on] and the `given` options set up, if they do."""
    table = settings.table("sign_on")
    given = {name: value for name, value in given.items() if value}
    if not (given or ("sign_on" in settings and table.get("enabled", bool, True))):
        return None
    for name in ("issuer", "client_id"):
        if name not in given and name not in table:
            raise table.error(f"single sign-on needs its {name}")
    return table.build(SignOn, "enabled", **given)


def lacks_claims(settings: SignOn, claims: Claims) -> bool:
    """Return whether `claims` leave out any that the settings read."""
    wanted = ["email", "email_verified", *settings.operators, *settings.project_operators]
    wanted += filter(None, [settings.tenant_claim])
    return any(_claim(claims, name) is None for name in wanted)


def identity_of(settings: SignOn, claims: Claims) -> Identity:
    """Return who the verified `claims` describe, or raise NotAdmitted."""
    _require_domain(settings, claims)
    # An address can change hands. Only the issuer and the subject together name one person.
    digest = hashlib.sha256(ascii([settings.issuer, claims["sub"]]).encode()).hexdigest()
    user = f"sso-{digest[:24]}"
    if _matches(settings.project_operators, claims):
        return Identity(user, operator=True)
    operator = _matches(settings.operators, claims)
    if settings.tenant_claim is None:
        return Identity(user, operator)
    try:
        (tenant,) = _as_list(_claim(claims, settings.tenant_claim))
        if type(tenant) in (str, int):
            return Identity(user, operator, tenant=str(tenant))
    except (ValueError, InputError):
        pass
    raise NotAdmitted("Your account does not name one organisation. Ask your administrator.")


def name_in(claims: Claims) -> str:
    """Return what to call the user on a page. It is no proof of who they are."""
    names = (claims.get(claim) for claim in ("preferred_username", "name", "email"))
    name = _verified_email(claims) or next((n for n in names if n and isinstance(n, str)), "")
    return one_line(name, MAX_NAME_CHARS)


def _require_domain(settings: SignOn, claims: Claims) -> None:
    if ANY_DOMAIN in settings.domains:
        return
    if not (email := _verified_email(claims)):
        raise NotAdmitted("Your account has no verified email address, so it cannot sign in here.")
    # Anyone can open a private Google account with a work address, and keep it after leaving.
    is_private = settings.issuer == _GOOGLE and not claims.get("hd")
    if is_private or email.rpartition("@")[2] not in settings.domains:
        raise NotAdmitted(f"{one_line(email)} may not sign in here. Use your work account.")


def _verified_email(claims: Claims) -> str:
    """Return the address in lower case, if the provider has verified it, or else ""."""
    email, verified = claims.get("email"), claims.get("email_verified")
    # Outside ASCII, lower case can make one domain into another.
    is_plain = isinstance(email, str) and "@" in email and email.rpartition("@")[2].isascii()
    return str(email).lower() if is_plain and (verified is True or verified == "true") else ""


def _matches(rule: ClaimRule, claims: Claims) -> bool:
    for name, wanted in rule.items():
        if name == "email":
            if _verified_email(claims) in [str(one).lower() for one in _as_list(wanted)]:
                return True
        elif any(value in _as_list(wanted) for value in _as_list(_claim(claims, name))):
            return True
    return False


def _claim(claims: Claims, name: str) -> Any:
    """Return a claim. Unless one has that very name, dots lead into nested objects."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for key in name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _are_texts(values: object) -> bool:
    is_list = isinstance(values, list | tuple)
    return is_list and all(isinstance(one, str) and one.strip() for one in _as_list(values))
