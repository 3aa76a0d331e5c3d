"""Tool and provider values as JSON text.

The *stored* form (`dumps`, `loads`) is strict JSON that loses nothing: what JSON lacks becomes a
one-key object such as `{"$bytes": "gIE="}`. The *plain* form (`plain`, `as_text`) is for people,
models and other programs, and is never read back.
"""

import base64
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic_core import from_json, to_json

from agent_journal.schemas.errors import NotStorable

# Far enough below Python's recursion limit that whatever was written can be read from any stack.
DEPTH_MAX = 200
# Python's default limit for reading a number. The writer's process may have raised its own.
DIGITS_MAX = 4300
_INT_LIMIT = 10**DIGITS_MAX
# More than any record can hold. A larger array is refused before it is turned into lists.
ARRAY_ITEMS_MAX = 2**25

_UNTAG: dict[str, Callable[[Any], Any]] = {
    "$bytes": base64.b64decode,
    "$float": float,
    "$decimal": Decimal,
    "$datetime": datetime.fromisoformat,
    "$date": date.fromisoformat,
    "$literal": lambda pair: {pair[0]: pair[1]},  # the user's own object that looks like a tag
}
_TAG_OPENING = b'{"$'
_TAG_MARK = ord("$")
_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode
_encode_spaced = json.JSONEncoder(ensure_ascii=False).encode


def dumps(value: Any) -> str:
    """The stored form of `value`. Raises `NotStorable`, naming the place, if it has none."""
    return packed(value).decode()


def packed(value: Any) -> bytes:
    """`dumps`, as UTF-8."""
    try:
        if _is_plain((value,), DEPTH_MAX):
            try:
                return to_json(value)
            except ValueError:  # it is several times quicker, but refuses half a surrogate pair
                pass
        return _encode(_tagged(value, DEPTH_MAX)).encode(errors="backslashreplace")
    except _Refusal as refusal:
        place = "".join(reversed(refusal.path[-12:])).lstrip(".") or "the value"
        raise NotStorable(escape_surrogates(f"{place} {refusal}")) from None
    except Exception as error:  # a value's own code can raise anything
        raise NotStorable(f"the value {_unreadable(error)}") from error


def loads(text: str) -> Any:
    """The value whose stored form is `text`."""
    return unpacked(text.encode())


def unpacked(data: bytes) -> Any:
    """`loads`, from UTF-8."""
    if _TAG_MARK not in data or _TAG_OPENING not in data:  # one byte is found far sooner
        try:
            return from_json(data, cache_strings="keys")
        except ValueError:  # as in `packed`
            pass
    return _decode_tagged(data.decode())


def stored(value: Any) -> Any:
    """`value` as it will come back from the journal."""
    return unpacked(packed(value))


def copied(value: Any) -> Any:
    """A stored value that shares nothing changeable with the original."""
    if type(value) is dict:
        return {key: item if type(item) is str else copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if type(value) is list else value


def plain(value: Any) -> Any:
    """A stored value in JSON's own types, so that a strict parser accepts it."""
    match value:
        case str() | int() | None:
            return value
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case date():
            return value.isoformat()
        case Decimal():
            return str(value)
        case _:
            return value


def as_text(value: Any) -> str:
    """A stored value as valid Unicode text: a string as itself, anything else as JSON.

    Models read tool results this way, and signed thinking is bound to the exact characters, so
    this rendering must never change.
    """
    text = value if isinstance(value, str) else _encode_spaced(plain(value))
    return escape_surrogates(text)


def canonical(value: Any) -> str:
    """One text for all values that differ only in the order of their keys."""
    return json.dumps(plain(value), sort_keys=True, separators=(",", ":"))


def finite(number: float | None) -> float | None:
    """None for NaN and infinity, which would spoil every sum that includes them."""
    return float(number) if number is not None and math.isfinite(number) else None


def escape_surrogates(text: str) -> str:
    """Spell out half a surrogate pair, which UTF-8 cannot carry, as JSON does."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a stored value with `change` applied to every string, keys included."""
    match value:
        case str():
            return change(value)
        case dict():
            return {change(key): map_text(item, change) for key, item in value.items()}
        case list():
            return [map_text(item, change) for item in value]
        case _:
            return value


def describe_error(error: BaseException) -> str:
    """An exception's class and text, even if its `__str__` raises."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return escape_surrogates(f"{type(error).__name__}: {text}" if text else type(error).__name__)


class _Refusal(Exception):
    """Collects the path on its way out, so that the usual case builds none."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.path: list[str] = []


def _unreadable(error: Exception) -> _Refusal:
    return _Refusal(f"cannot be written as JSON ({describe_error(error)[:500]})")


def _is_plain(items: Iterable[Any], depth_left: int) -> bool:
    """Whether each of these is made of JSON's own types, and needs no tag."""
    for item in items:
        kind = type(item)
        if kind is str or item is None or kind is bool:
            continue
        if kind is dict:
            for key in item:
                if type(key) is not str or key in _UNTAG:
                    return False
            item = item.values()
        elif kind is not list:
            if (kind is int or kind is float) and -1e300 < item < 1e300:
                continue
            return False
        if not (depth_left and _is_plain(item, depth_left - 1)):
            return False
    return True


def _tagged(value: Any, depth_left: int) -> Any:
    match value:
        case None | str() | bool():
            return value
        case int():
            if int.__abs__(value) >= _INT_LIMIT:
                raise _Refusal(f"cannot be written as JSON (it has over {DIGITS_MAX} digits)")
            return value
        case float():
            return value if math.isfinite(value) else {"$float": float.__repr__(value)}
        case _ if depth_left == 0:
            raise _Refusal(f"is nested more than {DEPTH_MAX} deep, or contains itself")
        case Mapping():
            members = _tagged_members(value, depth_left - 1)
            if len(members) == 1 and next(iter(members)) in _UNTAG:
                return {"$literal": list(*members.items())}
            return members
        case list() | tuple():
            items = islice(value, len(value))  # a subclass's iterator may never end
            return [_member(item, index, depth_left - 1) for index, item in enumerate(items)]
        case bytes() | bytearray() | memoryview():
            return {"$bytes": base64.b64encode(memoryview(value).tobytes()).decode()}
        case Decimal():
            return {"$decimal": Decimal.__str__(value)}
        case date() if value != value:  # pandas' NaT, a missing time
            return None
        case date():
            tag = "$datetime" if isinstance(value, datetime) else "$date"
            text = value.isoformat()
            _UNTAG[tag](text)  # a subclass may write what no reader could parse
            return {tag: text}
        case _:
            return _tagged(_simplified(value), depth_left - 1)


def _tagged_members(mapping: Mapping[Any, Any], depth_left: int) -> dict[str, Any]:
    pairs = [(_key(key), item) for key, item in islice(mapping.items(), len(mapping))]
    members = {key: _member(item, key, depth_left) for key, item in pairs}
    if len(members) < len(pairs):
        raise _Refusal("has two keys that are the same as text")
    return members


def _key(key: Any) -> str:
    return str.__str__(key) if isinstance(key, str) else as_text(stored(key))


def _member(item: Any, place: int | str, depth_left: int) -> Any:
    try:
        return _tagged(item, depth_left)
    except Exception as error:
        refusal = error if isinstance(error, _Refusal) else _unreadable(error)
        refusal.path.append(f"[{place}]" if isinstance(place, int) else f".{place}")
        raise refusal from None


def _simplified(value: Any) -> Any:
    """The data of an object whose class is not kept."""
    match value:
        case Enum():
            return value.value
        case set() | frozenset():
            return sorted(value, key=repr)
        case UUID() | PurePath() | time():
            return str(value)
        case timedelta():
            return value.total_seconds()
        case type():
            pass
        case _ if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        case _ if hasattr(value, "model_dump"):
            return value.model_dump()
        case _ if _is_numpy(value):
            return _from_numpy(value)
    raise _Refusal(f"is of type {type(value).__name__}, which cannot be stored; use plain data")


def _is_numpy(value: Any) -> bool:
    """By name, because numpy is optional and slow to import."""
    bases = {(base.__module__, base.__name__) for base in type(value).__mro__}
    return ("numpy", "generic") in bases or ("numpy", "ndarray") in bases


def _from_numpy(value: Any) -> Any:
    kind = value.dtype.kind
    if value.size > ARRAY_ITEMS_MAX:
        raise _Refusal(f"is an array of {value.size:,} items, which is too large to store")
    if kind == "c":
        raise _Refusal("holds complex numbers, which cannot be stored; use pairs of floats")
    if kind == "f":  # Python has no type for a long double
        value = value.astype(float)
    elif kind in "mM" and value.dtype.name.endswith(("[ns]", "[ps]", "[fs]", "[as]")):
        value = value.astype(f"{kind}8[us]")  # a finer time would become a bare integer
    return value.tolist()


def _untag(members: dict[str, Any]) -> Any:
    if len(members) == 1:
        [(key, item)] = members.items()
        if key in _UNTAG:
            return _UNTAG[key](item)
    return members


_decode_tagged = json.JSONDecoder(object_hook=_untag).decode
