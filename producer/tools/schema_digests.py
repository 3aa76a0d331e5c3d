"""Digests of a tool's schema. An approval holds only for the schema that it was asked under."""

import inspect
from hashlib import sha256
from inspect import Parameter
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, create_model

from agent_journal.producer.tools.context import ToolContext
from agent_journal.producer.tools.signatures import Function, QuietSchema
from agent_journal.schemas.values import canonical

_PROSE = ("title", "description", "examples", "$comment")
# The members of these keywords are data or names, so a "title" among them is not prose.
_DATA = ("default", "const", "enum", "discriminator")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs")


def digest_of(schema: dict[str, Any]) -> str:
    """The same for all schemas that differ only in their prose."""
    return _hash(_without_prose(schema))


def first_release_digest(function: Function) -> str | None:
    """The digest in an approval that version 0.1.0 asked for, if it could describe the function.

    That version read fewer kinds of parameter and hashed the prose too, so this must not change.
    """
    try:
        return _hash(_first_release_schema(function))
    except Exception:  # evaluating a user's hints can raise anything
        return None


def _hash(schema: dict[str, Any]) -> str:
    return sha256(canonical(schema).encode()).hexdigest()[:16]


def _without_prose(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_prose(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME:
            kept[keyword] = {name: _without_prose(each) for name, each in value.items()}
        elif keyword not in _PROSE:
            kept[keyword] = value if keyword in _DATA else _without_prose(value)
    return kept


def _first_release_schema(function: Function) -> dict[str, Any]:
    import docstring_parser

    parameters = inspect.signature(function).parameters.values()
    by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    try:
        hints = get_type_hints(function, localns={"ToolContext": ToolContext}, include_extras=True)
    except TypeError:
        hints = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    fields: dict[str, Any] = {}
    for index, each in enumerate(parameters):
        hint = hints.get(each.name, ToolContext if each.name == "ctx" else Any)
        if each.kind in by_name and hint not in (ToolContext, ToolContext | None):
            default = ... if each.default is each.empty else each.default
            fields[f"argument_{index}"] = (hint, Field(default, alias=each.name))
    is_open = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
    config = ConfigDict(extra="allow" if is_open else "forbid")
    model = create_model("Arguments", __config__=config, **fields)
    schema = model.model_json_schema(schema_generator=QuietSchema)
    del schema["title"]
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    described = {each.arg_name: each.description for each in doc.params if each.description}
    for name, member in schema["properties"].items():
        member.pop("title", None)
        if name in described:
            member.setdefault("description", described[name])
    return schema
