"""The settings for reaching an MCP server, and the masking of the secrets among them."""

import base64
import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from perdure.components.contract import UserFunction
from perdure.components.contract.toolkit import clean, is_http, mask, mask_values
from perdure.errors import ConfigError

# Results use a higher minimum, since masking every "true" and "8080" would garble them.
MIN_SECRET_CHARS_IN_ERROR = 4

StrPath = str | os.PathLike[str]


class ServerConfig:
    """The validated settings of one server. `MCP` documents the arguments.

    Every value of `env` and `headers` counts as a secret, as do the password and query of `url`.
    A server may echo them, above all in errors, so its output goes through the `mask_` methods.
    """

    def __init__(
        self,
        *,
        command: Sequence[StrPath] | None,
        env: Mapping[str, str] | None,
        cwd: StrPath | None,
        url: str | None,
        headers: Mapping[str, str] | Callable[..., Any] | None,
    ) -> None:
        if (command is None) == (url is None):
            raise ConfigError("Give MCP either command=[...] or url=..., and not both.")
        misplaced = headers if url is None else (env or cwd)
        if misplaced:
            raise ConfigError("MCP's env and cwd go with a command, and its headers with a url.")
        self.command = [] if command is None else _checked_command(command)
        self.cwd = None if cwd is None else os.fspath(cwd)
        self.url = url or ""
        self.env = _checked_mapping(env, "env", r"[^\0]*")
        values = [*self.env.values()]
        values += [line for value in self.env.values() for line in value.splitlines()]
        if url is not None:
            values += _url_secrets(url)
        self._secrets = set(values)
        self.headers_function = UserFunction(headers, "headers") if callable(headers) else None
        self._set_headers(None if callable(headers) else headers)

    def with_headers(self, headers: Mapping[str, str]) -> "ServerConfig":
        """Return these settings with the headers that `headers_function` gave."""
        own = copy.copy(self)
        own._set_headers(headers)
        return own

    def _set_headers(self, headers: Mapping[str, str] | None) -> None:
        self.headers = _checked_mapping(headers, "headers", r"([!-~]([ -~]*[!-~])?)?")
        # A token may be echoed without its scheme, such as "Bearer".
        tokens = (value.partition(" ")[2] for value in self.headers.values())
        self._secrets = {*self._secrets, *self.headers.values(), *tokens}

    def mask_text(self, text: str, *, error: bool = False) -> str:
        """Replace this server's secrets in `text` by `[hidden]`.

        With `error`, shorter values are masked too, and so is anything that looks like a secret.
        """
        if error:
            return clean(mask(text, self._secrets, min_chars=MIN_SECRET_CHARS_IN_ERROR))
        return clean(mask_values(text, self._secrets))  # a result must otherwise stay exact

    def mask_base64(self, encoded: str) -> str:
        """Mask the secrets in a base64-encoded text file. Return a binary file unchanged."""
        try:
            text = base64.b64decode(encoded).decode()
        except ValueError:
            return encoded
        masked = self.mask_text(text)
        return encoded if masked == clean(text) else base64.b64encode(masked.encode()).decode()

    def mask_json(self, value: Any) -> Any:
        """Mask the secrets in every string value inside a JSON value."""
        if isinstance(value, dict):
            return {clean(key): self.mask_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_json(item) for item in value]
        return self.mask_text(value) if isinstance(value, str) else value


def _checked_command(command: Sequence[StrPath]) -> list[str]:
    words = command if isinstance(command, list | tuple) else ()
    if not (words and all(isinstance(word, str | os.PathLike) for word in words)):
        raise ConfigError('MCP\'s command is a list of words, as in ["python", "server.py"].')
    return [os.fspath(word) for word in words]


def _checked_mapping(
    given: Mapping[str, str] | None, setting: str, value_pattern: str
) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"MCP's {setting} must map names to text.")
    for name, value in (given or {}).items():
        if not (
            isinstance(name, str) and isinstance(value, str) and re.fullmatch(value_pattern, value)
        ):
            raise ConfigError(
                f"{name!r} in MCP's {setting} cannot be sent. Give it text, with no stray "
                "line break or other special character."
            )
    return dict(given or {})


def _url_secrets(url: str) -> list[str]:
    """Return the URL's password and query values. Raises ConfigError if it is no HTTP URL."""
    if not (isinstance(url, str) and is_http(url)):
        raise ConfigError("MCP's url must start with http:// or https://, and name a host.")
    parts = urlsplit(url)
    password = parts.password or ""
    return [
        password,
        unquote(password),
        parts.query,
        *(value for _, value in parse_qsl(parts.query)),
    ]
