"""`local:` models: a GGUF file or a hub name, served by llama.cpp inside this process.

Importing this package imports nothing from the `local` extra.
"""

import threading
from pathlib import Path

from perdure.core.text import needs_extra
from perdure.errors import ConfigError
from perdure.models.local.address import LocalServer

__all__ = ["DEFAULT_MODEL", "LocalServer", "serve"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
DEFAULT_WINDOW = 8192


# Servers start one at a time, since they would only compete for the same disk and cores.
_starting = threading.Lock()
_by_request: dict[tuple[str, int | None], LocalServer] = {}
_by_model: dict[tuple[Path, int], LocalServer] = {}


def serve(name: str, context_window: int | None = None) -> LocalServer:
    """Return the server for `local:<name>`, downloading, converting and starting as needed.

    Blocks, and is safe to call from any thread. There is one server for each model and window,
    and it lives as long as the process. Every failure is a `ConfigError`.
    """
    if context_window is not None and (type(context_window) is not int or context_window < 1):
        raise ConfigError(f"context_window is {context_window!r}. Give a positive whole number.")
    name = DEFAULT_MODEL if name == "default" else name
    # A relative path means another file after a change of directory.
    request = (_absolute_if_present(name), context_window)
    if request not in _by_request:
        with _starting:
            _by_request[request] = _start(name, context_window)
    return _by_request[request]


def _absolute_if_present(name: str) -> str:
    try:
        return str(Path(name).resolve(strict=True)) if name else name
    except (OSError, ValueError, RuntimeError):
        return name


def _start(name: str, requested: int | None) -> LocalServer:
    try:
        from perdure.models.local import header, locate, server
    except ImportError as error:
        raise ConfigError(f"{needs_extra('A local model', 'local')} ({error})") from error

    model = header.read(locate.locate(name))
    window = requested or min(model.context_window, DEFAULT_WINDOW)
    if window > model.context_window:
        raise ConfigError(
            f"local:{name} has a window of {model.context_window} tokens, less than the {window} "
            f"asked for. Set context_window to {model.context_window} or less."
        )
    key = (model.parts[0].resolve(), window)
    if key not in _by_model:
        _by_model[key] = server.start(model, window)
    return _by_model[key]
