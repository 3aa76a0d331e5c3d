"""A run's totals: turns, calls, tokens and cost."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from agent_journal.schemas.events import ModelTurn, ToolResult, Usage
from agent_journal.schemas.values import finite

Number = TypeVar("Number", int, float)


@dataclass(slots=True)
class Totals:
    """A run's totals, without those of its child runs. None means that no value was reported."""

    model_turns: int = 0
    tool_calls: int = 0
    tool_results: int = 0
    tool_errors: int | None = 0
    input_tokens: int | None = None
    """Cached tokens included."""
    output_tokens: int | None = None
    cost_usd: float | None = None

    def add_turn(self, turn: ModelTurn) -> None:
        self.model_turns += turn.kept and not turn.joined
        self.cost_usd = add_known(self.cost_usd, turn.cost_usd)
        if turn.usage:
            self.input_tokens = add_known(self.input_tokens, prompt_tokens(turn.usage))
            self.output_tokens = add_known(self.output_tokens, turn.usage.output_tokens)

    def add_result(self, result: ToolResult) -> None:
        if result.status != "unknown":
            self.tool_errors = (self.tool_errors or 0) + (result.status == "error")
        elif self.tool_results == 0:
            self.tool_errors = None
        self.tool_results += 1


class UncountedReply(NamedTuple):
    """A provider's reply whose cost is not known, because it has no usage or no price."""

    model: str | None
    usage: Usage | None

    @property
    def has_tokens(self) -> bool:
        return has_tokens(self.usage)


def is_unpriced(turn: ModelTurn) -> bool:
    """Whether it has a cost that is not known."""
    is_step = turn.kept and not turn.joined
    return finite(turn.cost_usd) is None and (is_step or turn.usage is not None)


def prices_earlier_turns(turn: ModelTurn, totals: Totals) -> bool:
    """Whether its cost is that of the whole run so far. `totals` include the turn."""
    cost_usd = finite(turn.cost_usd)
    return cost_usd is not None and cost_usd == totals.cost_usd and is_from_totals(turn)


def is_from_totals(turn: ModelTurn) -> bool:
    """Whether its figures come from a transcript's running totals, and not from a provider.

    They then include the earlier turns that have no figures of their own.
    """
    return turn.usage is None or turn.usage.raw is None


def has_tokens(usage: Usage | None) -> bool:
    """No request is free, so counts that are all 0 mean that the provider reported nothing."""
    return bool(usage and (prompt_tokens(usage) or usage.output_tokens))


def prompt_tokens(usage: Usage) -> int | None:
    """The size of the request, cached tokens included."""
    cached = add_known(usage.cache_read_tokens, usage.cache_write_tokens)
    return add_known(usage.input_tokens, cached)


def add_known(total: Number | None, amount: Number | None) -> Number | None:
    """A sum in which None is unknown, and not zero."""
    return total if amount is None else amount if total is None else total + amount
