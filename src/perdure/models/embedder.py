"""`Embedder`, which turns texts into vectors, so that a search finds them by meaning."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import msgspec

from perdure.core.meaning import EmbeddingFailed
from perdure.core.request import Settings
from perdure.core.text import clean, clip, needs_extra
from perdure.errors import ConfigError
from perdure.models.bounds import Timeouts
from perdure.models.encoders import encoder
from perdure.models.endpoint import HttpEndpoint, checked_headers
from perdure.models.model import split_label
from perdure.models.pool import Pool, read_bounded
from perdure.models.providers import provider_for
from perdure.redaction import mask, mask_detected
from perdure.system.concurrency import in_thread

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
TIMEOUT_S = 60.0  # for one request to a provider
SLOW_QUERY_S = 2.0  # a provider that has not answered a query by then counts as down
PAUSE_S = 30.0  # after a failure, the embedder is not asked again for this long
MAX_REPLY_BYTES = 16_000_000
MAX_DIMENSIONS = 8192

logger = logging.getLogger("perdure")


class Embedder:
    """A model that lets a search go by meaning, for `Memory(embedder=)` and `perdure.open`.

    Args:
        name: `"local:default"`, `"local:OWNER/REPO"` or `"local:FOLDER"` for a model that runs
            here, or a provider's, as in `"openai:text-embedding-3-small"`.
        base_url: The server's address. The default is the same as for `Model`.
        api_key: The key. The default comes from the provider's environment variable.
        headers: Extra HTTP headers for each request.
        query_prefix: Text to put before each query, for a model that was trained with one.
        text_prefix: Text to put before each memory and message, likewise.
        min_similarity: A text that shares no word with a query is found only if the cosine of
            their vectors is at least this.

    Raises:
        ConfigError: The provider has no embeddings, a setting is not valid, or an extra is missing.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        query_prefix: str = "",
        text_prefix: str = "",
        min_similarity: float = 0.1,
    ) -> None:
        prefix, self._name = split_label(name)
        self.label = f"{prefix}:{self._name}"
        if not all(isinstance(text, str) for text in (query_prefix, text_prefix, api_key or "")):
            raise ConfigError(f"api_key, query_prefix and text_prefix of {name} must be text.")
        if not (isinstance(min_similarity, int | float) and -1 <= min_similarity <= 1):
            raise ConfigError(f"min_similarity of {name} must be a number from -1 to 1.")
        self.min_similarity = float(min_similarity)
        self._query_prefix, self._text_prefix = query_prefix, text_prefix
        self._paused_until = -math.inf
        self._server: _Server | None = None
        if prefix == "local":
            if base_url or api_key or headers:
                raise ConfigError(f"{name} runs here, so it takes no base_url, api_key or headers.")
            encoder.require_extra("A local embedder")
            self._name = DEFAULT_MODEL if self._name == "default" else self._name
        elif not find_spec("numpy"):
            raise ConfigError(needs_extra("An embedder", "embeddings"))
        else:
            self._server = _Server(prefix, self._name, base_url, api_key, headers)
        setup = repr((self._name, self._server and self._server.url, text_prefix))
        self.key = hashlib.sha256(setup.encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"Embedder({self.label!r})"

    async def embed(self, texts: Sequence[str], *, is_query: bool = False) -> list[list[float]]:
        """Return a vector for each text. A failure is logged, and raised as a PerdureError."""
        started = time.monotonic()
        if started < self._paused_until:
            raise EmbeddingFailed(f"The embedder {self.label} failed a moment ago.")
        prefix = self._query_prefix if is_query else self._text_prefix
        given = [prefix + (clean(text).strip() or ".") for text in texts]  # a provider refuses ""
        try:
            if self._server:
                return await self._server.embed(given)
            return await in_thread(lambda: self._embed_here(given))
        except EmbeddingFailed as error:
            raise self._pause(str(error)) from None
        except asyncio.CancelledError:
            if self._server and is_query and time.monotonic() > started + SLOW_QUERY_S:
                self._pause("It did not answer in time.")
            raise

    def _embed_here(self, texts: list[str]) -> list[list[float]]:
        try:
            return _checked(encoder.load(self._name).vectors(texts), len(texts))
        except Exception as error:  # onnxruntime's errors have no common base
            raise EmbeddingFailed(str(error)) from error

    def _pause(self, reason: str) -> EmbeddingFailed:
        self._paused_until = time.monotonic() + PAUSE_S
        logger.warning("The embedder %s failed, so searches go by words. %s", self.label, reason)
        return EmbeddingFailed(f"The embedder {self.label} failed. {reason}")


def as_embedder(given: object) -> Embedder | None:
    """Return the value of an `embedder` argument, which may be a name, as an `Embedder`."""
    if given is None or isinstance(given, Embedder):
        return given
    if not isinstance(given, str):
        raise ConfigError('embedder must be an Embedder, as in Embedder("local:default").')
    return Embedder(given)


class _Server:
    """A provider's embeddings API: Google's, or OpenAI's, which most others copy."""

    def __init__(
        self, prefix: str, name: str, base_url: str | None, api_key: str | None, headers: object
    ) -> None:
        provider, label = provider_for(prefix, name), f"{prefix}:{name}"
        if provider.protocol == "anthropic" or provider.cloud not in ("", "azure"):
            raise ConfigError(
                f"{prefix} cannot be an embedder. Use local:default, openai, azure, google, or a "
                "server with OpenAI's embeddings API, as openai:NAME with base_url."
            )
        base, self._name = provider.url(base_url), name.removeprefix("models/")
        self._is_google = provider.protocol == "google"
        path = f"/models/{self._name}:batchEmbedContents" if self._is_google else "/embeddings"
        self.url = base + path
        # It knows the provider's headers, keys and proxy.
        self._endpoint = HttpEndpoint(
            label,
            Settings(provider.protocol, prefix, name),
            base,
            timeouts=Timeouts(),
            provider=provider,
            api_key=api_key,
            headers=checked_headers(headers or {}, label),
        )
        if provider.key_variables and provider.is_official(base) and not self._endpoint.has_key():
            raise ConfigError(
                f"The embedder {label} needs an API key. Set {provider.key_variables[0]}, or pass "
                "Embedder(..., api_key=...)."
            )

    async def embed(self, texts: list[str]) -> list[list[float]]:
        import aiohttp

        pool = Pool.join()
        try:
            body = await in_thread(lambda: self._request([*map(mask_detected, texts)]))
            async with asyncio.timeout(TIMEOUT_S):
                reply = await self._post(pool, body)
            return await in_thread(lambda: _checked(self._vectors(reply), len(texts)))
        except (aiohttp.ClientError, OSError) as error:
            problem = f"It cannot be reached at {self.url} ({type(error).__name__})."
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            problem = f"Its reply has no usable vectors ({type(error).__name__}). Check base_url."
        finally:
            await pool.leave()
        raise EmbeddingFailed(problem)

    def _request(self, texts: list[str]) -> dict[str, Any]:
        if not self._is_google:
            return {"model": self._name, "input": texts}
        contents = ({"parts": [{"text": text}]} for text in texts)
        return {"requests": [{"model": f"models/{self._name}", "content": c} for c in contents]}

    def _vectors(self, reply: bytes) -> list[Any]:
        parsed = msgspec.json.decode(reply)
        if self._is_google:
            return [each["values"] for each in parsed["embeddings"]]
        in_order = sorted(parsed["data"], key=lambda each: dict(each).get("index", 0))
        return [each["embedding"] for each in in_order]

    async def _post(self, pool: Pool, body: dict[str, Any]) -> bytes:
        endpoint = self._endpoint
        headers = endpoint.headers() | {"accept": "application/json"}
        async with pool.session.post(
            self.url, json=body, headers=headers, proxy=endpoint.proxy, allow_redirects=False
        ) as response:
            reply = await read_bounded(response, MAX_REPLY_BYTES)
        if response.status != 200:
            said = mask(reply[:10_000].decode(errors="replace"), endpoint.secrets())
            raise EmbeddingFailed(f"It answered HTTP {response.status}: {clip(said, 300)!r}")
        return reply


def _checked(given: object, count: int) -> list[list[float]]:
    vectors = msgspec.convert(given, list[list[float]])
    if len(vectors) != count or len({len(vector) for vector in vectors}) > 1:
        raise ValueError("It gave the wrong number of vectors, or vectors of several sizes.")
    if not all(1 < len(v) <= MAX_DIMENSIONS and math.isfinite(sum(v)) for v in vectors):
        raise ValueError("It gave something other than vectors. Name a model for embeddings.")
    return vectors
