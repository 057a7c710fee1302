"""Asks a model server for a model's context window."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

from perdure.errors import ConfigError
from perdure.models.endpoint import HttpEndpoint
from perdure.models.failures import tls_failure
from perdure.models.pool import read_bounded

TIMEOUT_S = 10
LOAD_TIMEOUT_S = 600
MAX_REPORT_BYTES = 32 * 2**20

_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")

Fetch = Callable[..., Awaitable[Any]]


def reported_window(prefix: str, name: str, endpoint: HttpEndpoint) -> int | None:
    """Return the window that the server reports, or None if it gives none. This call blocks.

    Raises ConfigError if the server cannot be asked.
    """
    import aiohttp

    async def ask() -> Any:
        async with aiohttp.ClientSession() as session:

            async def fetch(url: str, body: Any = None) -> Any:
                timeout_s = LOAD_TIMEOUT_S if body else TIMEOUT_S
                async with session.request(
                    "POST" if body else "GET",
                    url,
                    json=body,
                    headers=endpoint.headers(),
                    proxy=endpoint.proxy,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(timeout_s, connect=TIMEOUT_S),
                    raise_for_status=True,
                ) as response:
                    data = await read_bounded(response, MAX_REPORT_BYTES)
                    if len(data) > MAX_REPORT_BYTES:
                        raise ValueError("the report is too long")
                    return json.loads(data) if data.strip() else None

            return await _ASK.get(prefix, _listed)(fetch, endpoint.base_url, name)

    try:
        window = asyncio.run(ask())
    except (aiohttp.ClientError, OSError) as error:
        if failure := tls_failure(error, endpoint.base_url):
            raise ConfigError(f"{prefix}:{name} {failure.detail}") from None
        status = getattr(error, "status", None)
        fix = (
            "Check the model's name and the key"
            if status
            else "Start the server, or check base_url"
        )
        raise ConfigError(
            f"Cannot learn the context window of {prefix}:{name} from {endpoint.base_url} "
            f"({f'HTTP {status}' if status else 'no answer'}). {fix}, or pass "
            "Model(..., context_window=...)."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return window if type(window) is int and window > 0 else None


async def _ollama(fetch: Fetch, url: str, name: str) -> Any:
    """Return the window that Ollama loads the model with, which is often far below its maximum."""
    root = url.removesuffix("/v1")
    # With no prompt this only loads the model, with the settings that a request would get.
    await fetch(f"{root}/api/generate", {"model": name, "stream": False})
    loaded = {model["name"].lower(): model for model in (await fetch(f"{root}/api/ps"))["models"]}
    return (loaded.get(name.lower()) or loaded[f"{name.lower()}:latest"])["context_length"]


async def _llamacpp(fetch: Fetch, url: str, name: str) -> Any:
    props = await fetch(f"{url.removesuffix('/v1')}/props?model={quote(name, safe='')}")
    return props["default_generation_settings"]["n_ctx"]


async def _one_model(fetch: Fetch, url: str, name: str) -> Any:
    model = await fetch(f"{url}/models/{quote(name.removeprefix('models/'), safe='')}")
    return model.get("inputTokenLimit") or model["max_input_tokens"]


async def _listed(fetch: Fetch, url: str, name: str) -> Any:
    model = {model["id"]: model for model in (await fetch(f"{url}/models"))["data"]}[name]
    return next(filter(None, map(model.get, _WINDOW_FIELDS)), None)


_ASK = {"ollama": _ollama, "llamacpp": _llamacpp, "google": _one_model, "anthropic": _one_model}
