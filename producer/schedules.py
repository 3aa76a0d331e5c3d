"""`Schedule`: the times at which a program's runs start."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from agent_journal.schemas.errors import UsageError

_EXAMPLE = '"0 9 * * MON-FRI Europe/Paris"'


class Schedule:
    """A cron line of five fields, or six with seconds first, and then a time zone or else UTC."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise UsageError(f"A schedule is a cron line and a time zone, such as {_EXAMPLE}.")
        *fields, last = text.split() or [""]
        has_zone = last in available_timezones()
        self._line = " ".join(fields) if has_zone else text
        self._zone = ZoneInfo(last) if has_zone else UTC
        try:
            next(self.ticks_after(datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            raise UsageError(
                f"{text!r} is not a valid schedule ({str(error) or 'it is never due'}): give a "
                f"cron line and a time zone, such as {_EXAMPLE}."
            ) from None

    def ticks_after(self, moment: datetime) -> Iterator[datetime]:
        """The ticks that follow `moment`, in UTC."""
        return (tick.astimezone(UTC) for tick in CronSim(self._line, moment.astimezone(self._zone)))
