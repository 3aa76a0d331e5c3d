"""A function's parameters and docstring, as a JSON schema and a validator."""

import builtins
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from inspect import Parameter
from types import MethodType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    NotRequired,
    ParamSpecArgs,
    ParamSpecKwargs,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from agent_journal.producer.tools.context import ToolContext
from agent_journal.schemas import values
from agent_journal.schemas.errors import NotStorable

Args = dict[str, Any]
Function = Callable[..., Any]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_RESERVED_NAMES = {"Config", *dir(BaseModel), *dir(type(BaseModel))}
# The default of a `TypedDict` key that is not required.
_OMITTED = object()


class QuietSchema(GenerateJsonSchema):
    """Leaves out a default that is not JSON, such as a sentinel, without a warning."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012


class Signature:
    """What a function takes. Hints are read on first use: they may name types defined later."""

    def __init__(self, function: Function, local_names: Mapping[str, Any] | None = None) -> None:
        self._function = function
        self._parameters = inspect.signature(function).parameters
        self._innermost = [*layers(function)][-1]
        self._local_names = self._names_in_scope() if local_names is None else local_names

    def describes(self, function: Function) -> bool:
        """A method has the same signature on every object."""
        if isinstance(function, MethodType) and isinstance(self._function, MethodType):
            return function.__func__ is self._function.__func__
        return function is self._function

    @cached_property
    def as_method(self) -> "Signature":
        """The signature without `self`."""
        return Signature(MethodType(self._function, object()), self._local_names)

    @cached_property
    def fields(self) -> dict[str, FieldInfo]:
        """The arguments that a caller gives, by the name of their parameter."""
        return {name: self._model.model_fields[_field_name(name)] for name in self._declared}

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The name in the schema, for each parameter that has another one there."""
        aliases = {name: field.validation_alias for name, field in self.fields.items()}
        return {
            name: alias.choices[0]
            for name, alias in aliases.items()
            if isinstance(alias, AliasChoices) and isinstance(alias.choices[0], str)
        }

    @property
    def takes_any_name(self) -> bool:
        return self._model.model_config.get("extra") == "allow"

    def describe(self) -> tuple[str, dict[str, Any]]:
        """The description and the JSON schema that a model is shown."""
        import docstring_parser

        doc = docstring_parser.parse(self._docstring())
        schema = self._model.model_json_schema(schema_generator=QuietSchema)
        schema.pop("title", None)
        described = {each.arg_name.lstrip("*"): each.description for each in doc.params}
        described |= {self.aliases.get(name, name): text for name, text in described.items()}
        for name, member in schema["properties"].items():
            member.pop("title", None)
            if described.get(name):
                member.setdefault("description", described[name])
        parts = filter(None, (doc.short_description, doc.long_description))
        separator = "\n\n" if doc.blank_after_short_description else "\n"
        return separator.join(parts), schema

    def validate(self, args: Any) -> Args:
        """The arguments by the name of their parameter, with defaults filled in."""
        valid = self._model.model_validate(args)
        named = {name: _listed(valid.__dict__[_field_name(name)]) for name in self._declared}
        for name, value in self._partial_keywords.items():
            # Pydantic copies a default, but `partial(f, log=lines)` means that very list.
            if name in self._parameters and _field_name(name) not in valid.model_fields_set:
                named[name] = value
        extra = (valid.model_extra or {}).items()
        named |= {name: value for name, value in extra if name not in named}
        for name in self._hidden:
            named[name] = self._partial_keywords[name]
        return {name: value for name, value in named.items() if value is not _OMITTED}

    def call(self, function: Function, args: Args, ctx: ToolContext | None) -> Any:
        """Call `function` with what `validate` returned."""
        keywords: Args = args | dict.fromkeys(self._context_names, ctx)
        positional = [keywords.pop(name) for name in self._positional_names]
        if self._variadic is not None:
            positional += keywords.pop(self._variadic.name)
        if hasattr(function, "raw_function"):  # pydantic's `validate_call` expects the aliases
            keywords = {self.aliases.get(name, name): value for name, value in keywords.items()}
        return function(*positional, **keywords)

    @cached_property
    def _model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            _field_name(name): _field(name, hint, default)
            for name, (hint, default) in self._declared.items()
        }
        hint = self._hint_of_other_keywords()
        if hint not in (None, Any):
            fields["__pydantic_extra__"] = dict[str, hint]
        config = ConfigDict(extra="forbid" if hint is None else "allow")
        return create_model("Arguments", __config__=config, **fields)

    @cached_property
    def _declared(self) -> dict[str, tuple[Any, Any]]:
        """The hint and the default of each argument that a caller gives."""
        declared: dict[str, tuple[Any, Any]] = {}
        for name, parameter in self._parameters.items():
            if name in self._context_names or name in self._hidden:
                continue
            hint = self._hints.get(name, Any)
            if parameter is self._variadic:
                declared[name] = (list[hint], Field(default_factory=list))
            elif _is_unpack(hint) and parameter.kind is Parameter.VAR_KEYWORD:
                declared |= _keys_of(get_args(hint)[0])
            elif parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                declared[name] = (hint, parameter.default)
        return declared

    def _hint_of_other_keywords(self) -> Any:
        """The type of each value in `**kwargs`, or None if no other keyword is allowed."""
        parameter = self._parameter_of_kind(Parameter.VAR_KEYWORD)
        hint = parameter and self._hints.get(parameter.name, Any)
        if _is_unpack(hint):
            return None
        return Any if hint is object or isinstance(hint, ParamSpecKwargs) else hint

    @cached_property
    def _variadic(self) -> Parameter | None:
        """The `*names` that a caller gives as a list. A wrapper's bare `*args` gets nothing."""
        parameter = self._parameter_of_kind(Parameter.VAR_POSITIONAL)
        if parameter is None:
            return None
        hint = self._hints.get(parameter.name, Any)
        is_untyped = hint in (Any, object) or isinstance(hint, ParamSpecArgs)
        is_unnamed = parameter.name in ("args", "a") or parameter.name.startswith("_")
        passes_on = is_unnamed or self._parameter_of_kind(Parameter.VAR_KEYWORD) is not None
        return None if is_untyped and passes_on else parameter

    @cached_property
    def _positional_names(self) -> list[str]:
        kinds = _POSITIONAL if self._variadic else (Parameter.POSITIONAL_ONLY,)
        return [name for name, each in self._parameters.items() if each.kind in kinds]

    def _parameter_of_kind(self, kind: object) -> Parameter | None:
        return next((each for each in self._parameters.values() if each.kind is kind), None)

    @cached_property
    def _context_names(self) -> list[str]:
        return [
            name
            for name in self._parameters
            if name not in self._hidden
            and (is_context(self._hints[name]) if name in self._hints else name == "ctx")
        ]

    @cached_property
    def _partial_keywords(self) -> Args:
        partials = [each for each in layers(self._function) if isinstance(each, partial)]
        return {name: value for each in reversed(partials) for name, value in each.keywords.items()}

    @cached_property
    def _hidden(self) -> set[str]:
        """Keywords that a `partial` binds to something that is not data, such as a client."""
        bound = self._partial_keywords.items()
        return {name for name, value in bound if name in self._parameters and not _is_data(value)}

    @cached_property
    def _hints(self) -> dict[str, Any]:
        annotations = {
            name: each.annotation
            for name, each in self._parameters.items()
            if each.annotation is not each.empty and name not in self._hidden
        }
        module = inspect.getmodule(self._innermost)
        global_names = getattr(self._innermost, "__globals__", vars(module) if module else {})
        type_parameters = getattr(self._innermost, "__type_params__", ())
        names = {"ToolContext": ToolContext, **self._local_names}
        names |= {each.__name__: each for each in type_parameters}
        holder = SimpleNamespace(__annotations__=annotations)
        return get_type_hints(holder, global_names, names, include_extras=True)

    def _names_in_scope(self) -> dict[str, Any]:
        """What the hints name in the enclosing functions and classes, whose frames soon end."""
        function = self._innermost
        if not inspect.isfunction(function) or "." not in function.__qualname__:
            return {}
        words = re.findall(r"\w+", str([each.annotation for each in self._parameters.values()]))
        found: dict[str, Any] = {}
        frame = inspect.currentframe()
        while frame is not None:
            encloses = function.__qualname__.startswith(f"{frame.f_code.co_qualname}.")
            if encloses and frame.f_globals is function.__globals__:
                scope = frame.f_locals
                found = {word: scope[word] for word in words if word in scope} | found
            frame = frame.f_back
        # A method named `list` or a variable named `date` must not hide the type.
        taken = found.keys() & (function.__globals__.keys() | vars(builtins).keys())
        return {
            name: value
            for name, value in found.items()
            if isinstance(value, type) or name not in taken
        }

    def _docstring(self) -> str:
        for layer in layers(self._function):
            is_bare_partial = isinstance(layer, partial) and "__doc__" not in vars(layer)
            if not is_bare_partial and (text := inspect.getdoc(layer)):
                return text
        return ""


def layers(function: Any, *, through_decorators: bool = True) -> Iterator[Any]:
    """A callable, and then each one that it stands for, down to the function that has the code."""
    yield function
    if isinstance(function, partial):
        inner = function.func
    elif isinstance(function, MethodType | staticmethod | classmethod):
        inner = function.__func__
    elif through_decorators and hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
    elif callable(function) and inspect.isfunction(type(function).__call__):
        inner = None if isinstance(function, type) else type(function).__call__
    else:
        inner = None
    if inner is not None:
        yield from layers(inner, through_decorators=through_decorators)


def is_unbound_method(function: Any) -> bool:
    """Whether it was defined in a class, and still expects its `self` or `cls`."""
    if isinstance(function, classmethod):
        return True
    if not inspect.isfunction(function):
        return False
    owner = function.__qualname__.rpartition(".")[0]
    if not owner or owner.endswith(">"):
        return False
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None:
        return False
    return first.name == "self" or (first.name == "cls" and first.annotation is first.empty)


def is_context(hint: Any) -> bool:
    """Whether a hint is `ToolContext`, perhaps optional or annotated."""
    if get_origin(hint) is Annotated:
        return is_context(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return any(map(is_context, get_args(hint)))
    return hint is ToolContext


def _field_name(name: str) -> str:
    """A parameter may have a name that a model's field may not, such as `schema` or `_id`."""
    is_reserved = name.startswith(("_", "model_")) or name in _RESERVED_NAMES
    return f"argument {name}" if is_reserved else name


def _field(name: str, hint: Any, default: Any) -> tuple[Any, Any]:
    """A parameter as a pydantic field. Its own name is accepted beside any alias."""
    if isinstance(default, FieldInfo):
        hint = Annotated[hint, default]
        default = Parameter.empty
    alias = FieldInfo.from_annotation(hint).validation_alias
    if alias is None:
        alias = name
    else:
        alias = AliasChoices(*(alias.choices if isinstance(alias, AliasChoices) else [alias]), name)
    if default is Parameter.empty:
        return hint, Field(validation_alias=alias)
    return hint, Field(default, validation_alias=alias)


def _is_unpack(hint: Any) -> bool:
    """`typing_extensions` has an `Unpack` of its own, so the name is compared."""
    return getattr(get_origin(hint), "__name__", None) == "Unpack"


def _keys_of(typed_dict: Any) -> dict[str, tuple[Any, Any]]:
    """The hint and the default of each keyword in `**options: Unpack[typed_dict]`."""
    keys: dict[str, tuple[Any, Any]] = {}
    for name, hint in get_type_hints(typed_dict, include_extras=True).items():
        is_required = name in typed_dict.__required_keys__
        if get_origin(hint) in (Required, NotRequired):
            is_required = get_origin(hint) is Required
            hint = get_args(hint)[0]
        keys[name] = (hint, Parameter.empty if is_required else _OMITTED)
    return keys


def _is_data(value: Any) -> bool:
    try:
        values.packed(value)
    except NotStorable:
        return False
    return True


def _listed(value: Any) -> Any:
    """Pydantic makes an `Iterable` lazy, so a hook or a first attempt would use up its items."""
    return list(value) if type(value).__name__ == "ValidatorIterator" else value
