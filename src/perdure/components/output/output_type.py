"""Turns an `output=` argument into a JSON Schema and a parser that validates answers.

The schema is stored with the turn's message as a `Contract`, so any process can check the answer.
A Python type cannot be stored, so its parser exists only in a process that was given the type.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from perdure.components.contract import Contract
from perdure.components.contract.toolkit import (
    clean_json,
    clip,
    exact_json,
    schemas,
    with_exact_numbers,
)
from perdure.errors import ConfigError

MAX_SCHEMA_CHARS = 500_000
MAX_ERRORS = 10
MAX_ERROR_CHARS = 400
_PLAIN_KEYWORDS = {"type", "items", "additionalProperties"}
# The errors that more text can cure, as Pydantic, jsonschema and msgspec name them.
_PYDANTIC_UNFINISHED = {"missing", "too_short", "string_too_short", "union_tag_not_found"}
_SCHEMA_UNFINISHED = {"required", "minItems", "minLength", "minProperties"}
_MSGSPEC_UNFINISHED = "Object missing required field"
_PREDICATE_WRAPPER = "val_func"  # in which Pydantic calls the function of a `Predicate`

Parser = Callable[[str], Any]  # takes JSON text, and returns its value or raises InvalidAnswer


class InvalidAnswer(Exception):
    """An answer failed validation. Each argument is one error message, written for the model."""


class IncompleteAnswer(InvalidAnswer):
    """All that is wrong with an answer is that it lacks something."""


class OutputType(NamedTuple):
    """A resolved `output=` argument.

    Attributes:
        contract: The JSON Schema that the answer must meet, with its fingerprint.
        parse: The parser of a Python type. It is None if `output=` was a JSON Schema.
        has_validators: Whether code of the type's own may reject an answer that meets the schema.
    """

    contract: Contract
    parse: Parser | None = None
    has_validators: bool = False


def resolve_output_type(output: Any) -> OutputType | None:
    """Resolve a type or a JSON Schema. Return None for `str`, which asks for plain text.

    Raises ConfigError if `output` is neither, or has no JSON form.
    """
    if output is str:
        return None
    if isinstance(output, Mapping):
        return OutputType(_to_contract(_checked_schema(output)))
    if output is None or isinstance(output, str | list | tuple):
        raise ConfigError(f"output is {output!r:.80}. Give a type, or a JSON Schema as a dict.")
    schema, parse, has_validators = _from_pydantic(output) or _from_msgspec(output)
    contract = _to_contract(schemas.map_schema(schema, _drop_non_json_default))
    return OutputType(contract, parse, has_validators)


def _drop_non_json_default(node: schemas.Schema) -> schemas.Schema:
    """Remove a default that JSON cannot hold, such as infinity. The parser still applies it."""
    try:
        json.dumps(node.get("default"), allow_nan=False)
    except ValueError:
        del node["default"]
    return node


def is_plain_data(contract: Contract) -> bool:
    """Return whether the schema's values need no Python class, as those of `list[int]` do not."""
    keywords: set[str] = set()
    schemas.map_schema(json.loads(contract.schema), keywords.update)
    return keywords <= _PLAIN_KEYWORDS


def schema_parser(contract: Contract) -> Parser:
    """Return a parser that validates against the stored schema and returns plain JSON data."""

    def parse(text: str) -> Any:
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        value = exact_json.loads(text)
        try:
            errors = [
                best_match([e]) for e in _schema_validator(contract.schema).iter_errors(value)
            ]
        except Unresolvable as error:
            raise ConfigError(
                f"The output schema refers to {error.ref!r}, which is not inside it"
            ) from None
        if errors:
            raise _invalid_answer(
                [(error.absolute_path, error.message) for error in errors],
                incomplete=all(map(_only_lacks, errors)),
            )
        return value

    return parse


def _only_lacks(error: Any) -> bool:
    """Return whether a jsonschema error says only that something is missing, in some branch."""
    broken_branches = {e.schema_path[0] for e in error.context if not _only_lacks(e)}
    has_open_branch = any(e.schema_path[0] not in broken_branches for e in error.context)
    return has_open_branch or error.validator in _SCHEMA_UNFINISHED


@lru_cache(64)
def _schema_validator(encoded: str) -> Any:
    return schemas.validator(json.loads(encoded), strict=True)


def _to_contract(schema: Any) -> Contract:
    encoded = json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    if len(encoded) > MAX_SCHEMA_CHARS:
        raise ConfigError(f"The output schema is over {MAX_SCHEMA_CHARS:,} characters. Shorten it.")
    return Contract(encoded, hashlib.sha256(encoded.encode()).hexdigest()[:16])


def _checked_schema(given: Mapping[str, Any]) -> Any:
    """Return a user's JSON Schema as plain data. Raises ConfigError if it cannot be used."""
    from jsonschema import SchemaError

    try:
        schema = clean_json(dict(given))
        encoded = _to_contract(schema).schema
        validator = _schema_validator(encoded)
    except (SchemaError, TypeError, ValueError) as error:
        problem = getattr(error, "message", error)
        raise ConfigError(f"output is not a valid JSON Schema: {problem}. Correct it.") from None
    for reference in schemas.references(schema):
        # A reference may name an $anchor, a $dynamicAnchor or an $id instead of a path.
        names = json.dumps(reference[1:]), json.dumps(reference)
        is_named = any(
            f'{key_ending}":{name}' in encoded for key_ending in ("nchor", "id") for name in names
        )
        if not is_named and schemas.resolve(schema, reference) is None:
            raise ConfigError(
                f"The output schema refers to {reference!r}, which is not inside it. Nothing is "
                "ever fetched: copy that schema into $defs."
            )
    try:
        validator.is_valid({})
    except RecursionError:
        raise ConfigError("The output schema refers to itself without end. Correct it.") from None
    return schema


def _from_pydantic(output: Any) -> tuple[Any, Parser, bool] | None:
    """Return the type's schema, parser and `has_validators`, or None if Pydantic lacks the type."""
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(output)
        schema = adapter.json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError):
        return None

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(with_exact_numbers(text, adapter.json_schema))
        except pydantic.ValidationError as error:
            problems = error.errors()
            raise _invalid_answer(
                [(problem["loc"], problem["msg"]) for problem in problems],
                incomplete=all(problem["type"] in _PYDANTIC_UNFINISHED for problem in problems),
            ) from None

    title = {"title": schema["title"]} if "title" in schema else {}
    return title | schemas.untitled(schema), parse, _runs_own_code(adapter.core_schema)


def _runs_own_code(node: Any) -> bool:
    """Return whether validating by a Pydantic core schema calls a function of the user's."""
    if isinstance(node, list | tuple):
        return any(map(_runs_own_code, node))
    if not isinstance(node, dict):
        return False
    if callable(function := node.get("function")):
        function = getattr(function, "func", function)  # inside a `partial`
        is_pydantics = str(getattr(function, "__module__", "")).partition(".")[0] == "pydantic"
        if not is_pydantics or getattr(function, "__name__", "") == _PREDICATE_WRAPPER:
            return True
    # Fields have names of any kind, so only a schema's own settings are looked at here.
    is_schema = isinstance(node.get("type"), str)
    if is_schema and (node.get("post_init") or node.get("custom_init")):
        return True
    skipped = ("serialization", "metadata", "default") if is_schema else ()
    return any(_runs_own_code(part) for key, part in node.items() if key not in skipped)


def _from_msgspec(output: Any) -> tuple[Any, Parser, bool]:
    """Return the same for a type that Pydantic does not support.

    Those are msgspec's structs, and `typing.TypedDict` on Python 3.11.
    """
    try:
        schema, decoder = msgspec.json.schema(output), msgspec.json.Decoder(output)
    except (TypeError, NameError) as error:
        raise ConfigError(
            f"output={output!r} has no JSON form ({str(error).split('. ')[0]}). Use a Pydantic "
            "model, a dataclass, a TypedDict, a plain type or a JSON Schema."
        ) from None

    def parse(text: str) -> Any:
        try:
            return decoder.decode(text)
        except msgspec.DecodeError as error:
            incomplete = str(error).startswith(_MSGSPEC_UNFINISHED)
            raise (IncompleteAnswer if incomplete else InvalidAnswer)(str(error)) from None

    return schema, parse, _has_post_init(msgspec.inspect.type_info(output), set())


def _has_post_init(node: Any, seen: set[int]) -> bool:
    """Return whether a class anywhere in msgspec's description of a type has `__post_init__`."""
    if isinstance(node, tuple):
        return any(_has_post_init(part, seen) for part in node)
    if not isinstance(node, msgspec.Struct) or id(node) in seen:
        return False
    seen.add(id(node))
    own = hasattr(getattr(node, "cls", None), "__post_init__")
    return own or _has_post_init(msgspec.structs.astuple(node), seen)


def _invalid_answer(problems: list[tuple[Any, str]], *, incomplete: bool) -> InvalidAnswer:
    """Build the exception from (path, message) pairs, limiting their number and length."""
    lines = [f"{'.'.join(map(str, path)) or 'the answer'}: {message}" for path, message in problems]
    more = [f"and {len(lines) - MAX_ERRORS} more"] if len(lines) > MAX_ERRORS else []
    kind = IncompleteAnswer if incomplete else InvalidAnswer
    return kind(*(clip(line, MAX_ERROR_CHARS) for line in lines[:MAX_ERRORS]), *more)
