"""A model as a user names it."""

import difflib
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec

from perdure.core.request import ModelInfo, Settings
from perdure.core.text import clean, clean_json
from perdure.core.usage import Prices
from perdure.errors import ConfigError
from perdure.models import catalogue
from perdure.models.endpoint import Endpoint, HttpEndpoint, Timeouts
from perdure.models.providers import PROVIDERS

MAX_DEFAULT_RESERVE = 8192
_SLOW = Timeouts(first_token_s=1800, idle_s=600)  # a CPU may read a long prompt for many minutes


class Model:
    """A model and how to reach it: `Model("openai-chat:name", base_url=..., context_window=...)`.

    `max_output` is the room reserved for a reply, and is sent as its limit. Without it, an eighth
    of the window is reserved, up to 8,192 tokens. `context_window` and `prices` override the
    catalogue. `extra_body` is merged into each request, and is logged: keep secrets in `headers`.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        context_window: int | None = None,
        max_output: int | None = None,
        temperature: float | None = None,
        prices: Prices | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        timeouts: Timeouts | None = None,
    ) -> None:
        self._prefix, self._name = _split(name)
        for setting, value in (("context_window", context_window), ("max_output", max_output)):
            if value is not None and (type(value) is not int or value < 1):
                raise ConfigError(f"{setting} of {name} is {value!r}. Give a number of tokens.")
        try:
            self._extra_body = msgspec.to_builtins(clean_json(dict(extra_body or {}))) or None
        except (TypeError, ValueError) as error:
            raise ConfigError(f"extra_body of {name} must be JSON: {error}.") from None
        self._base_url = base_url and _checked_url(base_url, "base_url")
        self._api_key = api_key
        self._window = context_window
        self._max_output = max_output
        self._temperature = temperature
        self._prices = prices
        self._headers = dict(headers or {})
        self._timeouts = timeouts
        self._resolving = threading.Lock()
        self._resolved: tuple[ModelInfo, Endpoint] | None = None

    @property
    def label(self) -> str:
        return f"{self._prefix}:{self._name}"

    def __repr__(self) -> str:
        return f"Model({self.label!r})"

    def _resolve(self) -> tuple[ModelInfo, Endpoint]:
        """Look the model up, or load it. The first call may block for long."""
        with self._resolving:
            self._resolved = self._resolved or self._connect()
            return self._resolved

    def _connect(self) -> tuple[ModelInfo, Endpoint]:
        if self._prefix == "local":
            return self._connect_local()
        provider = PROVIDERS[self._prefix]
        variable = provider.url_variable
        url = self._base_url or _checked_url(
            os.environ.get(variable) or provider.base_url, variable
        )
        official = url == provider.base_url
        window, prices = self._window, self._prices
        if window is None or prices is None:
            listed_window, listed_prices = catalogue.look_up(self._name, provider.catalogue, url)
            window, prices = window or listed_window, prices or listed_prices
        info = self._info(provider.catalogue if official else self._prefix, window, prices)
        on_this_machine = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        return info, HttpEndpoint(
            self.label,
            info.settings,
            url,
            api_key=self._api_key,
            key_variables=provider.key_variables,
            needs_key=official,
            headers=self._headers,
            timeouts=self._timeouts or (_SLOW if on_this_machine else Timeouts()),
        )

    def _connect_local(self) -> tuple[ModelInfo, Endpoint]:
        from perdure.models.local import serve

        server = serve(self._name, self._window)
        # A small model may never stop by itself, so its reply is always limited.
        self._max_output = self._max_output or _reserve(server.context_window)
        info = self._info("local", server.context_window, self._prices or Prices(0.0, 0.0))
        return info, HttpEndpoint(
            self.label,
            info.settings,
            server.base_url,
            api_key=server.api_key,
            timeouts=self._timeouts or _SLOW,
            serial=True,
        )

    def _info(self, provider: str, window: int | None, prices: Prices | None) -> ModelInfo:
        reserve = self._max_output or _reserve(window)
        if window is not None and reserve >= window:
            raise ConfigError(
                f"max_output of {self.label} ({reserve:,}) leaves no room for a request in its "
                f"window ({window:,}). Lower it."
            )
        settings = Settings(
            PROVIDERS[self._prefix].protocol,
            provider,
            self._name,
            self._max_output,
            self._temperature,
            self._extra_body,
        )
        # Exactly as the log will give them back, so that a rebuilt request has the same bytes.
        try:
            settings = msgspec.json.decode(msgspec.json.encode(settings), type=Settings)
        except (msgspec.ValidationError, TypeError) as error:
            raise ConfigError(f"A setting of {self.label} has the wrong type: {error}.") from None
        return ModelInfo(self.label, settings, window, reserve, prices)


Models = str | Model | Sequence[str | Model]


def as_models(models: Models) -> list[Model]:
    given: Any = models if isinstance(models, list | tuple) else [models]
    if not given:
        raise ConfigError("The list of models is empty. Name at least one.")
    return [model if isinstance(model, Model) else Model(model) for model in given]


def _reserve(window: int | None) -> int:
    return MAX_DEFAULT_RESERVE if window is None else max(1, min(window // 8, MAX_DEFAULT_RESERVE))


def _split(label: object) -> tuple[str, str]:
    prefix, _, name = clean(label).partition(":") if isinstance(label, str) else ("", "", "")
    prefix, name = prefix.strip().lower(), name.strip()
    if name and prefix in PROVIDERS:
        return prefix, name
    near = difflib.get_close_matches(prefix, PROVIDERS, 1) if name else []
    raise ConfigError(
        f"Unknown model {label!r}. Write it as provider:name"
        + (f", such as '{near[0]}:{name}'" if near else "")
        + f". The providers are {', '.join(PROVIDERS)}."
    )


def _checked_url(url: str, setting: str) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.query:
        raise ConfigError(
            f"{setting} must look like http://localhost:8000/v1: a scheme, a host and a path. "
            "Pass credentials as api_key or headers."
        )
    return url.strip().rstrip("/")
