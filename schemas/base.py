"""What all written records share."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from agent_journal.schemas.errors import UsageError

JSON_TEXT = "JSON text in an Avro string"
Json = Annotated[Any, JSON_TEXT]

UNSTAMPED = datetime.fromtimestamp(0, UTC)
RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,100}")


class Model(BaseModel):
    """A frozen value that is one Avro record."""

    # Build validators on first use, so that commands start quickly.
    model_config = ConfigDict(frozen=True, defer_build=True)

    @property
    def type(self) -> str:
        """The Avro record's name."""
        return type(self).__name__


class Record(NamedTuple):
    """One record of a topic. `time_ms` is the broker's time. A `value` of None is a tombstone."""

    offset: int
    time_ms: int
    value: bytes | None
    key: bytes | None = None


def check_run_id(run_id: str) -> str:
    """Return `run_id` if it can name a topic."""
    if not isinstance(run_id, str) or not RUN_ID.fullmatch(run_id):
        shown = ascii(run_id)[:120]
        raise UsageError(
            f"{shown} is not a valid run id: use 1 to 100 letters, digits, '-' and '_'."
        )
    return run_id


def now() -> datetime:
    """This machine's clock. It dates records; leases use the broker's."""
    return datetime.now(UTC)
