"""The table of providers: each prefix of a model's name, with its protocol, URL and key.

The table never changes. A user's own provider comes with its `Model`, or from an installed package.
"""

import difflib
import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from perdure.core.request import MediaLimits
from perdure.errors import ConfigError

LOOPBACK = ("localhost", "127.0.0.1", "::1")

IMAGES = ("image/png", "image/jpeg", "image/webp", "image/gif")
DOCUMENTS = (*IMAGES, "application/pdf")
_GEMINI = (*IMAGES[:3], "image/heic", "image/heif", "application/pdf", "audio/", "video/")
_VERSIONED = re.compile(r"/v\d+((alpha|beta)\d*)?$")
_CLAUDE_MEDIA = MediaLimits(100, 5 * 2**20, 28_000_000, 8000, many=20, max_edge_of_many=2000)
_PROTOCOLS = ("chat", "responses", "anthropic", "google")
_PREFIX = re.compile(r"[a-z][a-z0-9_.-]{0,39}")
ENTRY_POINTS = "perdure.providers"


class Provider(NamedTuple):
    """How to reach a provider: `Model("acme:large", provider=Provider("chat", "https://..."))`.

    A package can offer one under a prefix, as an entry point in the group `perdure.providers`.

    Args:
        protocol: `"chat"` (Chat Completions), `"responses"`, `"anthropic"` or `"google"`.
        base_url: The provider's address, such as `"https://api.acme.example/v1"`.
        url_variable: An environment variable that overrides the address.
        key_variables: The environment variables that may hold the key. With none, none is needed.
        catalogue: The provider's id in genai-prices, which gives windows and prices.
        path: What is added to an address that does not end in a version, such as `"/v1"`.
        accepts: The media types that its models take.
        token_variable: An environment variable with a bearer token, to stand in for the key.
        self_hosted: Whether users run it themselves, so that it is free and may be slow.
    """

    protocol: str
    base_url: str = ""
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    catalogue: str = ""
    path: str = ""
    accepts: tuple[str, ...] = IMAGES
    media: MediaLimits = MediaLimits()
    token_variable: str = ""
    self_hosted: bool = False
    cloud: str = ""  # the module in `clouds` that finds its address and signs its requests

    def url(self, given: str | None) -> str:
        """Return the base URL: the given one, or else the environment's, or else the default."""
        url = given or os.environ.get(self.url_variable) or self.base_url
        if not url:
            variable = self.url_variable or "the provider's base_url"
            raise ConfigError(f"Set {variable}, or pass Model(..., base_url=...).")
        if self.url_variable == "OLLAMA_HOST" and "://" not in url:  # as Ollama reads it
            url = f"http://{url}" + ("" if re.search(r":\d+(/|$)", url) else ":11434")
        url = checked_url(url, "base_url" if given else self.url_variable or "base_url")
        if self.cloud == "vertex":  # its version depends on the model
            url = _VERSIONED.sub("", url)
        if _VERSIONED.search(url):
            return url
        return url.removesuffix(self.path.rpartition("/")[0]) + self.path  # it may end in /openai

    def is_official(self, url: str) -> bool:
        """Return whether `url` is the provider's own API, which needs a key and has its prices."""
        return not self.self_hosted and (not self.base_url or url == self.url(self.base_url))


def is_http(url: str) -> bool:
    """Return whether `url` is a well-formed http or https URL."""
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def is_secure(url: object) -> bool:
    """Return whether `url` uses TLS, or else stays on this machine."""
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        host = parts.hostname or ""
        if parts.scheme == "http":
            return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
    return parts.scheme == "https" and bool(host)


def checked_url(url: str, setting: str) -> str:
    """Return `url` without a trailing slash, or raise ConfigError that names `setting`.

    Error messages repeat the address, so it may have no part that could hold a secret.
    """
    url = url.strip() if isinstance(url, str) else ""
    if not is_http(url) or "@" in urlsplit(url).netloc or "?" in url or "#" in url:
        raise ConfigError(
            f"{setting} must look like http://localhost:8000/v1: a scheme, a host and a path. "
            "Pass credentials as api_key or headers."
        )
    return url.rstrip("/")


def provider_for(prefix: str, name: str, given: Provider | None = None) -> Provider:
    """Return the provider of the model `prefix:name`, or raise ConfigError that lists them all."""
    if given is not None:
        return _checked_provider(prefix, given)
    if provider := PROVIDERS.get(prefix) or _installed(prefix):
        return provider
    raise unknown_model(f"{prefix}:{name}", prefix, name)


def unknown_model(label: object, prefix: str = "", name: str = "") -> ConfigError:
    """Return the error for a model's name that has no known prefix."""
    from importlib.metadata import entry_points

    known = list(dict.fromkeys([*PROVIDERS, *sorted(entry_points(group=ENTRY_POINTS).names)]))
    near = difflib.get_close_matches(prefix, known, 1)
    return ConfigError(
        f"Unknown model {label!r}. Write it as provider:name"
        + (f", such as '{near[0]}:{name}'" if near else "")
        + f". The providers are {', '.join(known)}."
    )


def _installed(prefix: str) -> Provider | None:
    """Return the provider that an installed package offers under `prefix`, if one does."""
    from importlib.metadata import entry_points

    offers = {entry.value: entry for entry in entry_points(group=ENTRY_POINTS, name=prefix)}
    if len(offers) > 1:
        raise ConfigError(
            f"The prefix {prefix} is claimed by {' and '.join(sorted(offers))}. Uninstall one."
        )
    for source, entry in offers.items():
        try:
            offered = entry.load()
        except Exception as error:
            raise ConfigError(
                f"Loading the provider {prefix} from {source} raised {type(error).__name__}. Fix "
                "or uninstall that package."
            ) from error
        return _checked_provider(prefix, offered)
    return None


def _checked_provider(prefix: str, provider: Provider) -> Provider:
    if prefix in PROVIDERS or not _PREFIX.fullmatch(prefix):
        raise ConfigError(
            f"A provider of your own cannot have the prefix {prefix!r}. Choose one that is not "
            "built in, of up to 40 letters, digits and hyphens."
        )
    if not isinstance(provider, Provider) or provider.protocol not in _PROTOCOLS:
        raise ConfigError(
            f"The provider {prefix} must be a Provider whose protocol is one of "
            f"{', '.join(_PROTOCOLS)}."
        )
    for field, default in Provider._field_defaults.items():
        value, kind = getattr(provider, field), type(default)
        if kind is tuple:
            if not (isinstance(value, tuple | list) and all(type(one) is str for one in value)):
                raise ConfigError(f"{field} of the provider {prefix} must be a list of strings.")
        elif not isinstance(value, kind):
            raise ConfigError(f"{field} of the provider {prefix} must be a {kind.__name__}.")
    if provider.cloud:
        raise ConfigError(f"The provider {prefix} cannot set cloud. Use a built-in prefix.")
    if provider.base_url:
        checked_url(provider.base_url, f"base_url of the provider {prefix}")
    return provider


def for_claude(provider: Provider, max_bytes: int = _CLAUDE_MEDIA.max_bytes) -> Provider:
    """Return `provider` with Claude's protocol and media, which are the same on every cloud."""
    media = replace(_CLAUDE_MEDIA, max_bytes=max_bytes)
    return provider._replace(protocol="anthropic", accepts=DOCUMENTS, media=media)


def _hosted(name: str, base_url: str, protocol: str = "chat") -> Provider:
    prefix = name.upper()
    return Provider(protocol, base_url, f"{prefix}_BASE_URL", (f"{prefix}_API_KEY",), name)


def _self_hosted(base_url: str, url_variable: str, key_variable: str) -> Provider:
    return Provider("chat", base_url, url_variable, (key_variable,), path="/v1", self_hosted=True)


_OPENAI = _hosted("openai", "https://api.openai.com/v1", "responses")._replace(accepts=DOCUMENTS)

PROVIDERS = {
    "openai": _OPENAI,
    "openai-chat": _OPENAI._replace(protocol="chat"),
    "anthropic": for_claude(_hosted("anthropic", "https://api.anthropic.com"))._replace(
        path="/v1", token_variable="ANTHROPIC_AUTH_TOKEN"
    ),
    "google": Provider(
        "google",
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "google",
        "/v1beta",
        _GEMINI,
        MediaLimits(max_bytes=18_000_000),
    ),
    "azure": Provider(
        "responses",
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_variables=("AZURE_OPENAI_API_KEY",),
        catalogue="azure",
        path="/openai/v1",
        accepts=DOCUMENTS,
        media=MediaLimits(max_images=50),
        token_variable="AZURE_OPENAI_AD_TOKEN",
        cloud="azure",
    ),
    "bedrock": Provider(
        "chat",
        url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        catalogue="aws",
        cloud="bedrock",
    ),
    "vertex": Provider(
        "google",
        url_variable="GOOGLE_VERTEX_BASE_URL",
        catalogue="google",
        path="/v1beta1",
        accepts=_GEMINI,
        media=MediaLimits(max_bytes=18_000_000),
        cloud="vertex",
    ),
    "openrouter": _hosted("openrouter", "https://openrouter.ai/api/v1")._replace(accepts=DOCUMENTS),
    "groq": _hosted("groq", "https://api.groq.com")._replace(
        path="/openai/v1", media=MediaLimits(5, 4_000_000, 4_000_000)
    ),
    "mistral": _hosted("mistral", "https://api.mistral.ai")._replace(
        path="/v1", media=MediaLimits(8, 10_000_000)
    ),
    "deepseek": _hosted("deepseek", "https://api.deepseek.com")._replace(accepts=()),
    "xai": _hosted("xai", "https://api.x.ai")._replace(
        catalogue="x-ai", path="/v1", accepts=IMAGES[:2]
    ),
    "together": _hosted("together", "https://api.together.xyz")._replace(path="/v1"),
    "fireworks": _hosted("fireworks", "https://api.fireworks.ai/inference")._replace(
        path="/v1", media=MediaLimits(30, 10_000_000, 10_000_000)
    ),
    "cerebras": _hosted("cerebras", "https://api.cerebras.ai")._replace(
        path="/v1", accepts=IMAGES[:2]
    ),
    "moonshot": _hosted("moonshot", "https://api.moonshot.ai")._replace(
        catalogue="moonshotai", path="/v1"
    ),
    "ollama": _self_hosted("http://localhost:11434", "OLLAMA_HOST", "OLLAMA_API_KEY"),
    "vllm": _self_hosted("http://localhost:8000", "VLLM_BASE_URL", "VLLM_API_KEY"),
    "llamacpp": _self_hosted("http://localhost:8080", "LLAMACPP_BASE_URL", "LLAMA_API_KEY"),
    "local": Provider("chat", accepts=(), self_hosted=True),
}
