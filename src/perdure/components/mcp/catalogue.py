"""Names a server's tools for the model, and validates their arguments."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from perdure.components.contract.toolkit import (
    LongNumber,
    Schema,
    clip,
    long_numbers,
    map_long_numbers,
    schemas,
)

MAX_NAME_CHARS = 64
MAX_ERROR_CHARS = 500


def provider_safe_names(names: Sequence[str]) -> list[str]:
    """Return, for each name, a tool name that every provider accepts.

    A valid name is kept. In any other, invalid characters become "_", and a name that is then too
    long or no longer unique ends in a hash of the original.
    """
    sanitized = [re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name) for name in names]
    counts = Counter(sanitized)
    return [
        safe
        if len(safe) <= MAX_NAME_CHARS and (safe == name or counts[safe] == 1)
        else f"{safe[: MAX_NAME_CHARS - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        for name, safe in zip(names, sanitized, strict=True)
    ]


def argument_error(parameters: str, arguments: dict[str, Any]) -> str | None:
    """Return why `arguments` do not meet the JSON Schema `parameters`, or None if they do.

    This blocks, and raises RecursionError if either is nested too deeply.
    """
    from jsonschema.exceptions import best_match

    schema = json.loads(parameters)
    try:
        arguments = encode_long_numbers(parameters, arguments)
    except (ValueError, TypeError, AttributeError) as invalid:
        return str(invalid)
    try:
        error = best_match(schemas.validator(schema, strict=False).iter_errors(arguments))
    except RecursionError:
        raise
    except Exception:  # the schema is broken or has a remote $ref, so the server must check
        return None
    if error is None:
        return None
    where = ".".join(map(str, error.absolute_path))
    return clip(f"{where}: {error.message}" if where else error.message, MAX_ERROR_CHARS)


def encode_long_numbers(parameters: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Replace each number that a float would round by an integer or a string.

    The SDK sends any number that is not whole as a float. This raises ValueError for a long number
    that is not whole, unless the JSON Schema `parameters` allows a string in its place.
    """

    def encode(number: LongNumber, options: list[Schema]) -> int | str:
        whole = number.as_int()
        if whole is not None:
            return whole
        if any("string" in option.get("type", ()) for option in options):
            return str(number)
        raise ValueError(
            f"{clip(str(number), MAX_ERROR_CHARS)} has more digits than can be sent to this "
            "tool. Round it to 15 digits if that does no harm"
        )

    if not long_numbers(arguments):
        return arguments
    encoded: dict[str, Any] = map_long_numbers(arguments, json.loads(parameters), encode)
    return encoded
