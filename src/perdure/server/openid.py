"""OpenID Connect's code flow with PKCE, as the client of one provider.

Authlib builds the requests and validates the ID token, and aiohttp carries them. Nothing is kept
here between the two halves of a sign-in, so any server on the store can finish one.
"""

import secrets
import time
from typing import Any, NamedTuple, Self

import aiohttp
from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from perdure.core.text import one_line, parse_json
from perdure.models.pool import read_bounded
from perdure.models.providers import is_secure
from perdure.models.proxy import proxy_for
from perdure.server.sign_on import SignOn, lacks_claims

TIMEOUT_S = 15
MAX_BYTES = 2**20  # of one of the provider's answers
METADATA_S = 3600  # how long the provider's description of itself is kept
LEEWAY_S = 60  # how far the provider's clock may be from this one
# These all use a public key, so neither "none" nor the client's own secret can sign a token.
ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]


class ProviderUnavailable(Exception):
    """The provider cannot be reached, or is not what the settings say. The text is for the log."""


class SignInRefused(Exception):
    """The code or the ID token is not valid for this sign-in. The text is for the log."""


class Challenge(NamedTuple):
    """The random values that tie the end of a sign-in to the browser that began it."""

    state: str
    nonce: str
    verifier: str

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_hex(16), secrets.token_hex(16), secrets.token_hex(32))


class OpenIdClient:
    def __init__(self, settings: SignOn) -> None:
        self.settings = settings
        self._metadata: dict[str, Any] = {}
        self._fresh_until = 0.0

    async def authorization_url(self, challenge: Challenge, callback: str, *, afresh: bool) -> str:
        """Return where to send the browser. With `afresh`, the provider asks who it is again."""
        return prepare_grant_uri(
            (await self._discover())["authorization_endpoint"],
            self.settings.client_id,
            "code",
            callback,
            [*dict.fromkeys(["openid", *self.settings.scopes])],
            challenge.state,
            nonce=challenge.nonce,
            code_challenge=create_s256_code_challenge(challenge.verifier),
            code_challenge_method="S256",
            prompt="login" if afresh else None,
        )

    async def claims_for(self, code: str, challenge: Challenge, callback: str) -> dict[str, Any]:
        """Redeem a code, and return the user's verified claims."""
        metadata = await self._discover()
        tokens = await self._redeem(metadata, code, challenge, callback)
        # The keys are fetched for each sign-in, so a change of keys takes effect at once.
        claims = self._validated(tokens, await _fetch(metadata["jwks_uri"]), challenge)
        if not (lacks_claims(self.settings, claims) and metadata.get("userinfo_endpoint")):
            return claims
        bearer = {"Authorization": f"Bearer {tokens['access_token']}"}
        more = await _fetch(metadata["userinfo_endpoint"], bearer)
        if more.get("sub") != claims["sub"]:
            raise SignInRefused("The user's details are about another subject than the ID token.")
        if claims.get("email", more.get("email")) != more.get("email"):
            more.pop("email_verified", None)  # it is about another address
        return more | claims

    async def _discover(self) -> dict[str, Any]:
        if time.monotonic() < self._fresh_until:
            return self._metadata
        issuer = self.settings.issuer
        found = await _fetch(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
        if found.get("issuer") != issuer:
            named = one_line(repr(found.get("issuer")))
            raise ProviderUnavailable(f"The provider's issuer is {named}, and not {issuer!r}.")
        optional = ["userinfo_endpoint"] if found.get("userinfo_endpoint") else []
        for name in ("authorization_endpoint", "token_endpoint", "jwks_uri", *optional):
            if not is_secure(found.get(name)):
                raise ProviderUnavailable(f"The provider gives no https:// address as its {name}.")
        self._metadata, self._fresh_until = found, time.monotonic() + METADATA_S
        return found

    async def _redeem(
        self, metadata: dict[str, Any], code: str, challenge: Challenge, callback: str
    ) -> dict[str, Any]:
        secret, method = self.settings.client_secret.strip(), "client_secret_basic"
        if method not in (metadata.get("token_endpoint_auth_methods_supported") or [method]):
            method = "client_secret_post"
        url, headers, body = ClientAuth(
            self.settings.client_id, secret, method if secret else "none"
        ).prepare(
            "POST",
            metadata["token_endpoint"],
            {"Content-Type": "application/x-www-form-urlencoded"},
            prepare_token_request(
                "authorization_code", "", callback, code=code, code_verifier=challenge.verifier
            ),
        )
        tokens = await _fetch(url, dict(headers), body)
        if not all(isinstance(tokens.get(name), str) for name in ("id_token", "access_token")):
            raise ProviderUnavailable("The provider's answer lacks an ID token or an access token.")
        return tokens

    def _validated(self, tokens: dict[str, Any], keys: Any, challenge: Challenge) -> dict[str, Any]:
        expected = {
            "nonce": challenge.nonce,
            "client_id": self.settings.client_id,
            "access_token": tokens["access_token"],
        }
        options: Any = {
            "iss": {"essential": True, "value": self.settings.issuer},
            "aud": {"essential": True, "value": self.settings.client_id},
            "sub": {"essential": True},
        }
        registry = JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
        try:
            token = jwt.decode(tokens["id_token"], KeySet.import_key_set(keys), registry=registry)
            CodeIDToken(token.claims, token.header, options, expected).validate(leeway=LEEWAY_S)
        except (JoseError, ValueError, KeyError, TypeError) as error:
            raise SignInRefused(f"The ID token is not valid: {one_line(str(error))}") from None
        return token.claims


async def _fetch(
    url: str, headers: dict[str, str] | None = None, body: str | None = None
) -> dict[str, Any]:
    """Return the JSON object at `url`. No redirect is followed, since it could carry a secret."""
    try:
        async with aiohttp.request(
            "POST" if body else "GET",
            url,
            headers={"Accept": "application/json", **(headers or {})},
            data=body,
            allow_redirects=False,
            proxy=proxy_for(url),
            timeout=aiohttp.ClientTimeout(TIMEOUT_S),
        ) as response:
            data = await read_bounded(response, MAX_BYTES)
        answer = parse_json(data[:MAX_BYTES].decode())
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise ProviderUnavailable(f"{url} gave no JSON ({type(error).__name__}).") from None
    if not isinstance(answer, dict):
        raise ProviderUnavailable(f"{url} gave no JSON object.")
    if answer.get("error") == "invalid_grant":
        raise SignInRefused("The provider refused the code. It has expired, or has been used.")
    if response.status != 200 or "error" in answer:
        said = one_line(str(answer.get("error", "")), 60)
        raise ProviderUnavailable(f"{url} answered {response.status} {said}.")
    return answer
