"""Reading the messages of `RunState`, which keep their provider's or framework's shape."""


def text_in(message):
    """Its text, without calls. Pydantic AI's parts have a `part_kind` in place of a `type`."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    texts = (
        part["content"] if part.get("part_kind") == "text" else part.get("text") for part in content
    )
    return "\n".join(filter(None, texts))
