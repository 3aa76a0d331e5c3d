"""A model API on loopback whose replies come from a script, for the demo, examples and tests.

It speaks Anthropic Messages, OpenAI Chat Completions and OpenAI Responses to the real SDKs.
"""

from agent_journal.fleet.scripted.script import (
    Json,
    Refusal,
    Reply,
    Script,
    call,
    in_order,
    say,
    text,
    turns_in,
    use,
)
from agent_journal.fleet.scripted.server import ScriptedApi, client_for

__all__ = [
    "Json",
    "Refusal",
    "Reply",
    "Script",
    "ScriptedApi",
    "call",
    "client_for",
    "in_order",
    "say",
    "text",
    "turns_in",
    "use",
]
