"""Content blocks as users give them: in a tool's result, a goal or a message."""

import base64
import binascii
from dataclasses import dataclass
from typing import Any

from agent_journal.schemas import values
from agent_journal.schemas.errors import NotStorable, UsageError


@dataclass(frozen=True)
class Content:
    """Returned by a tool: the provider's own content blocks, such as text and images."""

    blocks: list[dict[str, Any]]


def blocks_of(content: Content) -> list[dict[str, Any]] | str:
    """The content in JSON's own types. Raises `NotStorable` if it cannot be sent to a model."""
    given = values.stored(content.blocks)
    if isinstance(given, str):
        return values.escape_surrogates(given)
    listed = given if isinstance(given, list) else [given]
    blocks = [_block(each, f"Content[{index}]") for index, each in enumerate(listed)]
    # Providers refuse a text block that is empty.
    blocks = [each for each in blocks if each["type"] != "text" or each["text"].strip()]
    return values.map_text(blocks, values.escape_surrogates)


def input_blocks(given: Any) -> list[dict[str, Any]] | None:
    """A goal or a message as blocks, from any form that `Content` takes. None if it has none."""
    if not isinstance(given, Content):
        listed = list(given) if isinstance(given, list | tuple) else [given]
        not_text = [each for each in listed if not isinstance(each, str)]
        if not not_text or not all(map(_has_type, not_text)):
            return None
        given = Content(listed)
    if not (blocks := blocks_of(given)):
        raise UsageError("The content blocks are empty: give some text or an image.")
    return [_block(blocks, "Content")] if isinstance(blocks, str) else blocks


def _has_type(block: Any) -> bool:
    kind = block.get("type") if isinstance(block, dict) else getattr(block, "type", None)
    return isinstance(kind, str)


def _block(block: Any, place: str) -> dict[str, Any]:
    match block:
        case str():
            return {"type": "text", "text": block}
        case {"type": "text", "text": text}:
            return _plain(block, place) | {"text": values.as_text(_plain(text, f"{place}.text"))}
        case {"type": "text"}:
            raise NotStorable(f'{place} is a text block with no "text"')
        case {"type": "image" | "document"} if not isinstance(block.get("source"), dict):
            raise NotStorable(f'{place} needs a "source" object')
        case {"type": str()}:
            return _plain(block, place)
        case _:
            raise NotStorable(f'{place} is not a content block; use a dict with a "type"')


def _plain(value: Any, place: str) -> Any:
    match value:
        case {"type": "base64", "data": bytes() as data}:
            return _plain(value | {"data": _base64_text(data)}, place)
        case dict():
            return {key: _plain(item, f"{place}.{key}") for key, item in value.items()}
        case list():
            return [_plain(item, f"{place}[{index}]") for index, item in enumerate(value)]
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise NotStorable(f"{place} is bytes that are not text; use base64") from None
        case _:
            return values.plain(value)


def _base64_text(data: bytes) -> str:
    """`data` is base64 already, or a file's own bytes: no image or PDF is also valid base64."""
    unwrapped = b"".join(data.split())
    try:
        base64.b64decode(unwrapped, validate=True)
    except binascii.Error:
        return base64.b64encode(data).decode()
    return unwrapped.decode()
