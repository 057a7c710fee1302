"""Starts the server for a GGUF file without letting a bad file take this process down.

llama.cpp aborts on some malformed models, the kernel kills a process that asks for too much
memory, and neither can be caught. So the first load of each file and window is tried in a
child process, which also yields llama.cpp's own account of a failure.
"""

import http.client
import os
import re
import subprocess
import sys
from contextlib import closing
from importlib import resources
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from perdure.errors import ConfigError
from perdure.models.local import cache, engine
from perdure.models.local.address import LocalServer
from perdure.models.local.header import Header

TRIAL_LOAD_TIMEOUT_S = 900
PROPS_TIMEOUT_S = 60

_LOG_PREFIX = re.compile(r"^[\d.]+ E ")


class _Generation(Struct):
    n_ctx: int


class _Capabilities(Struct):
    supports_tools: bool = False


class _Props(Struct):
    default_generation_settings: _Generation
    chat_template_caps: _Capabilities


def start(model: Header, window: int) -> LocalServer:
    """Start a llama.cpp server for the model, with a window of `window` tokens."""
    path, template = str(model.parts[0]), _template(model)
    try:
        key = f"loads {cache.fingerprint(model.parts)} {window} {engine.VERSION}"
        if cache.read_note(key) is None:
            _trial_load(path, window, template)
            cache.write_note(key, path)
        address, api_key = engine.launch(path, window, template)
        props = _props(address, api_key)
    except (OSError, RuntimeError, ValueError, subprocess.SubprocessError) as error:
        raise ConfigError(
            f"Cannot serve {path}: {error} Check that there is enough free memory, "
            "or lower context_window."
        ) from error
    return LocalServer(
        base_url=f"{address}/v1",
        api_key=api_key,
        context_window=props.default_generation_settings.n_ctx,
        supports_tools=props.chat_template_caps.supports_tools,
    )


def _template(model: Header) -> str:
    """Return the chat template to use, or an empty string for the model's own.

    SmolLM2's own leaves out `tools`. SmolLM3's leaves out earlier calls, and makes it think for
    minutes on a CPU. Both get one of Perdure's.
    """
    own = model.chat_template
    if model.pre_tokenizer == "smollm" and "SmolLM" in own and "tools" not in own:
        name = "smollm2.jinja"
    elif "SmolLM" in own and "/no_think" in own and "tool_calls" not in own:
        name = "smollm3.jinja"
    else:
        return ""
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _trial_load(path: str, window: int, template: str) -> None:
    child = subprocess.run(
        [sys.executable, "-P", "-m", engine.__name__, path, str(window), template],
        # The child must find the packages that this process found.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TRIAL_LOAD_TIMEOUT_S,
    )
    if child.returncode == 0:
        return
    lines = [_LOG_PREFIX.sub("", line).strip() for line in child.stderr.splitlines()]
    cause = next(filter(None, lines), f"it ended with status {child.returncode}")
    raise ConfigError(
        f"llama.cpp cannot load {path}: {cause[:300].rstrip('.')}. If memory ran out, lower "
        "context_window or name a smaller model; if the model is new, upgrade xllamacpp; "
        "otherwise delete the file and fetch it again."
    )


def _props(address: str, api_key: str) -> _Props:
    # Not urllib, which would send the key to any proxy that the environment names.
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=PROPS_TIMEOUT_S)
    with closing(connection):
        connection.request("GET", "/props", headers={"Authorization": f"Bearer {api_key}"})
        return msgspec.json.decode(connection.getresponse().read(), type=_Props)
