"""The prefixes that a model's name can have, and what each stands for."""

from typing import NamedTuple


class Provider(NamedTuple):
    protocol: str
    base_url: str = ""
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    catalogue: str = ""  # its id in genai-prices


PROVIDERS = {
    "openai-chat": Provider(
        "chat", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), "openai"
    ),
    "local": Provider("chat"),
}
