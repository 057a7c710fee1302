"""Rewrites a JSON Schema into the subset that a provider can enforce.

A rewrite may ask for less than the original, since answers are always validated against that too.
It never rules out something that the user needs: an open mapping is not closed, and a schema that
has one is not rewritten for a provider that cannot leave it open.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from perdure.core import exact_json
from perdure.core.exact_json import LongNumber
from perdure.core.text import parse_json

Schema = dict[str, Any]

_MAPS = ("properties", "$defs", "definitions", "patternProperties", "dependentSchemas")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = (
    "items",
    "additionalProperties",
    "not",
    "propertyNames",
    "contains",
    "if",
    "then",
    "else",
)
_SHAPE = frozenset(
    {"type", "description", "enum", "items", "anyOf", "$ref", "$defs", "definitions"}
    | {"properties", "required", "additionalProperties"}
)
_SILENT = frozenset({"title", "$schema", "$id", "$comment", "discriminator", "examples"})
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_NULL = {"type": "null"}
_MAY_HAVE_SLIP = re.compile(r'null|"(?:\s|\\[nrt])*[\[{]')


class Dialect(NamedTuple):
    """The part of JSON Schema that one provider can enforce."""

    keywords: frozenset[str]  # enforced besides the shape; the rest move into the description
    all_required: bool = False  # an optional property must be a required one that may be null
    open_mappings: bool = False
    recursion: bool = False


_BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
OPENAI = Dialect(_BOUNDS | {"format"}, all_required=True, recursion=True)
ANTHROPIC = Dialect(frozenset({"format"}))
GEMINI = Dialect(_BOUNDS | {"format", "prefixItems"}, open_mappings=True)


class _CannotEnforce(Exception):
    pass


def map_schema(schema: Any, change: Callable[[Schema], Any]) -> Any:
    """Apply `change` to a copy of every subschema, the innermost first."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            result[key] = {name: map_schema(item, change) for name, item in value.items()}
        elif key in (*_LISTS, "items") and isinstance(value, list):
            result[key] = [map_schema(item, change) for item in value]
        elif key in _SINGLES:
            result[key] = map_schema(value, change)
    return change(result)


def resolve(root: Schema, reference: str) -> Any:
    """Return what a local `$ref` points to, or None. Remote references are never fetched."""
    from urllib.parse import unquote

    if reference != "#" and not reference.startswith("#/"):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = dict(zip(map(str, range(len(found))), found, strict=True))
        found = found.get(key) if isinstance(found, dict) else None
    return found


def map_long_numbers(
    value: Any, root: Schema, change: Callable[[LongNumber, list[Schema]], Any]
) -> Any:
    """Return a copy of `value` in which `change` has replaced each number that a float would round.

    `change` also gets the subschemas of `root` that may describe that number.
    """

    def walk(item: Any, given: list[Any]) -> Any:
        if not isinstance(item, LongNumber | list | dict):
            return item
        options = _options(given, root)
        if isinstance(item, LongNumber):
            return change(item, options)
        if isinstance(item, list):
            return [walk(v, [_of_item(o, n) for o in options]) for n, v in enumerate(item)]
        options = [option for option in options if has_tags(item, option.get("properties") or {})]
        return {
            key: walk(v, [field for option in options for field in _of_property(option, key)])
            for key, v in item.items()
        }

    return walk(value, [root])


def as_meant(arguments: str, parameters: str) -> str:
    """Return a call's JSON without two slips that models make, where the schema rules them out.

    A list or object that was sent as JSON text is parsed, and a null for an optional property is
    dropped, so that its default applies.
    """
    if not _MAY_HAVE_SLIP.search(arguments):
        return arguments

    def walk(item: Any, given: list[Any]) -> Any:
        options = _options(given, root)
        if isinstance(item, str) and not _allows(options, "string"):
            item = _parsed_container(item)
        if isinstance(item, list):
            return [walk(v, [_of_item(o, n) for o in options]) for n, v in enumerate(item)]
        if not isinstance(item, dict):
            return item
        options = [option for option in options if has_tags(item, option.get("properties") or {})]
        optional = {
            key
            for option in options
            for key in option.get("properties", ())
            if key not in option.get("required", ())
        }
        meant = {}
        for key, value in item.items():
            fields = [field for option in options for field in _of_property(option, key)]
            if not (value is None and key in optional) or _allows(_options(fields, root), "null"):
                meant[key] = walk(value, fields)
        return meant

    try:
        root, sent = json.loads(parameters), exact_json.loads(arguments)
        meant = walk(sent, [root])
    except (ValueError, TypeError, AttributeError, RecursionError):
        return arguments  # they or the schema are malformed, which validation reports
    return arguments if meant == sent else exact_json.dumps(meant, ensure_ascii=False)


def _allows(options: list[Schema], kind: str) -> bool:
    """Return whether a value of the type "string" or "null" may meet one of these schemas."""
    python_type = str if kind == "string" else type(None)

    def allows(option: Schema) -> bool:
        if "type" in option:
            return kind in option["type"]
        if "enum" in option or "const" in option:
            return python_type in map(type, option.get("enum", [option.get("const")]))
        return not option.keys() & {"$ref", "anyOf", "oneOf", "allOf"}  # it takes anything

    return not options or any(map(allows, options))


def _parsed_container(text: str) -> Any:
    try:
        return parse_json(text) if text.lstrip()[:1] in ("[", "{") else text
    except ValueError:
        return text


def has_tags(value: dict[str, Any], fields: Schema) -> bool:
    """Return whether `value` agrees with the `const` fields, which tag a branch of a union."""
    tags = {k: f["const"] for k, f in fields.items() if isinstance(f, dict) and "const" in f}
    return all(value.get(key) in (None, tag) for key, tag in tags.items())


def _options(given: list[Any], root: Schema) -> list[Schema]:
    """Return the schemas, and all that they refer to or combine."""
    found: dict[int, Schema] = {}
    waiting = list(given)
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(resolve(root, str(schema.get("$ref"))))
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += schema.get(key) or ()
    return list(found.values())


def _of_item(schema: Schema, index: int) -> Any:
    first = schema.get("prefixItems") or ()
    return first[index] if index < len(first) else schema.get("items")


def _of_property(schema: Schema, key: str) -> list[Any]:
    if key in (fields := schema.get("properties") or {}):
        return [fields[key]]
    return [schema.get("additionalProperties"), *(schema.get("patternProperties") or {}).values()]


def references(schema: Any) -> set[str]:
    """Return every `$ref` and `$dynamicRef` in a schema."""
    found: set[str] = set()

    def note(node: Schema) -> Schema:
        found.update(str(node[key]) for key in ("$ref", "$dynamicRef") if key in node)
        return node

    map_schema(schema, note)
    return found


def validator(schema: Any, *, strict: bool) -> Any:
    """Return jsonschema's validator for the schema's draft. It never fetches a remote `$ref`.

    With `strict`, a broken schema raises SchemaError, and values must also meet their `format`.
    """
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    draft = validators.validator_for(schema, Draft202012Validator)
    if strict:
        draft.check_schema(schema)
    formats = draft.FORMAT_CHECKER if strict else None
    # The empty registry is what keeps jsonschema off the network.
    return draft(schema, registry=Registry(), format_checker=formats)


def rewrite(encoded: str, dialect: Dialect) -> Schema | None:
    """Return the schema in a form that the provider can enforce, or None if there is none."""
    rewritten: Schema | None = json.loads(_rewritten_json(encoded, dialect))
    return rewritten


@lru_cache(maxsize=256)
def _rewritten_json(encoded: str, dialect: Dialect) -> str:
    """Cache the rewrite as text, so that each caller gets a copy of its own."""
    return json.dumps(_rewrite_root(encoded, dialect))


def _rewrite_root(encoded: str, dialect: Dialect) -> Schema | None:
    root = json.loads(encoded)
    if not dialect.recursion and _is_recursive(root):
        return None
    try:
        rewritten: Schema = map_schema(root, lambda node: _rewrite(node, dialect))
    except _CannotEnforce:
        return None
    dangling = any(resolve(rewritten, reference) is None for reference in references(rewritten))
    return None if dangling else rewritten


def _is_recursive(root: Schema) -> bool:
    import graphlib

    edges = {name: references(resolve(root, name)) for name in references(root)}
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError:
        return True
    return False


def _rewrite(node: Schema, dialect: Dialect) -> Schema:
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if len(node.get("allOf", ())) == 1 and isinstance(node["allOf"][0], dict):
        node = node.pop("allOf")[0] | node
    inner = [*node.get("properties", {}).values(), *node.get("anyOf", ()), node.get("items", {})]
    unsupported = {"allOf", "oneOf", "patternProperties", "prefixItems"} - dialect.keywords
    if unsupported & node.keys() or not all(isinstance(child, dict) for child in inner):
        raise _CannotEnforce
    if ("anyOf" in node or "$ref" in node) and {"type", "properties"} & node.keys():
        raise _CannotEnforce
    if "$ref" in node:  # it may have no siblings
        return {key: node[key] for key in ("$ref", "$defs", "definitions") if key in node}
    if "anyOf" not in node:
        _close(node, dialect)
    kept = _SHAPE | (dialect.keywords - (set() if node.get("format") in _FORMATS else {"format"}))
    described = {key: value for key, value in node.items() if key not in kept | _SILENT}
    if described:
        notes = [node.get("description"), json.dumps(described, ensure_ascii=False)]
        node["description"] = " ".join(filter(None, notes))
    return {key: value for key, value in node.items() if key in kept}


def _close(node: Schema, dialect: Dialect) -> None:
    if "type" not in node and "enum" in node:
        names = {
            str: "string",
            bool: "boolean",
            int: "integer",
            float: "number",
            type(None): "null",
        }
        kinds = list(dict.fromkeys(names.get(type(value)) for value in node["enum"]))
        if None in kinds:
            raise _CannotEnforce
        node["type"] = kinds[0] if len(kinds) == 1 else kinds
    if "type" not in node and "properties" in node:
        node["type"] = "object"
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    others = node.get("additionalProperties", not node.get("properties"))
    is_open = (
        kinds == [None]
        or ("object" in kinds and others is not False)
        or ("array" in kinds and not {"items", "prefixItems"} & node.keys())
    )
    if is_open and not dialect.open_mappings:
        raise _CannotEnforce
    if "object" not in kinds or is_open:
        return
    properties, required = node.setdefault("properties", {}), node.get("required", [])
    if not properties.keys() >= set(required):
        raise _CannotEnforce
    node["additionalProperties"] = False
    if dialect.all_required:
        for name, child in properties.items():
            if name not in required and _NULL not in child.get("anyOf", ()):
                properties[name] = {"anyOf": [child, _NULL]}
        node["required"] = list(properties)


def untitled(schema: Any) -> Any:
    """Drop the titles that pydantic makes from names. They cost tokens and say nothing."""
    return map_schema(schema, lambda node: {k: v for k, v in node.items() if k != "title"})
