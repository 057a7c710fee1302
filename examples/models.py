"""The examples' model: PERDURE_MODEL, else a provider whose key is set, else a local one."""

import os
import sys

MODEL_FOR_KEY = {
    "ANTHROPIC_API_KEY": "anthropic:claude-sonnet-5-5",
    "OPENAI_API_KEY": "openai:gpt-6-luna",
    "GEMINI_API_KEY": "google:gemini-3.8-flash",
    "GOOGLE_API_KEY": "google:gemini-3.8-flash",
}
SMALL_MODEL_NOTICE = """\
No PERDURE_MODEL or provider key is set, so this runs SmolLM3-3B on your CPU. The first run
downloads 6.2 GB. It is a small model: it shows how Perdure works, and it makes mistakes. For a
better one, set {keys},
or PERDURE_MODEL=provider:name (see docs/guides/models.md)."""


def choose_model() -> str:
    keyed = [model for key, model in MODEL_FOR_KEY.items() if os.environ.get(key)]
    if chosen := os.environ.get("PERDURE_MODEL") or next(iter(keyed), None):
        return chosen
    print(SMALL_MODEL_NOTICE.format(keys=", ".join(MODEL_FOR_KEY)), file=sys.stderr)
    return "local:default"
