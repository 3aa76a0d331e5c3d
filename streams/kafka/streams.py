"""Topics on a Kafka-compatible cluster."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from agent_journal.schemas.base import Record
from agent_journal.schemas.errors import JournalError, Unavailable
from agent_journal.streams.folders import make_private_folder, make_subfolder
from agent_journal.streams.forks import abandon, reset_in_child
from agent_journal.streams.kafka.activity import ACTIVITY, ACTIVITY_CONFIG, Announcer, KafkaActivity
from agent_journal.streams.kafka.admin import KafkaAdmin
from agent_journal.streams.kafka.config import REQUEST_WAIT_S, KafkaSettings
from agent_journal.streams.kafka.consumer import PROMPT, STEADY, KafkaMembership, KafkaTail
from agent_journal.streams.kafka.producer import KafkaAppender
from agent_journal.streams.protocol import AppendUnconfirmed, NoSuchTopic, Partition, TooLarge
from agent_journal.streams.sqlite.connection import explained

IDLE_READERS_MAX = 16
# A broker serves one connection's requests in turn, each with its sync. So once this many appends
# are waiting on the first producer, the others are spread over several.
WAITING_MAX = 3
# The same once it has this many topics, because a producer goes through them all at each append.
TOPICS_MAX = 100
PRODUCERS_MAX = 6
# Each batch costs a sync. But a topic's size cap applies to whole batches, so after one refusal
# they are kept small.
BATCH_BYTES_FIRST = 900_000
BATCH_BYTES_SMALL = 16_384
# Kafka has no request for the time, so a record is written and its timestamp is read.
CLOCK = Partition("clock")
CLOCK_CACHE_S = 60
CLOCK_RETENTION_MS = 3_600_000
ANNOUNCER_RETRY_S = 60
_DAY_MS = 86_400_000
# A deleted run must leave the disk, and not wait for a segment to fill.
_COMPACT_CONFIG = {
    "cleanup.policy": "compact",
    "max.compaction.lag.ms": str(_DAY_MS),
    "compression.type": "zstd",  # worth the cost for large records that stay for years
}


class _Clients:
    """One process's connections. Those inherited through fork() would never send."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.pid = os.getpid()
        self.admin = KafkaAdmin(settings)
        self.appenders: dict[int, KafkaAppender] = {}
        self.idle_readers: list[KafkaTail] = []
        self.announcer: Announcer | None = None
        self.announcer_due = 0.0


class KafkaStreams:
    """The journal in one namespace of a cluster."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self._lock = threading.RLock()
        self._clients: _Clients | None = None
        self._batch_bytes = BATCH_BYTES_FIRST
        self._clock: tuple[int, float] | None = None
        reset_in_child(self, KafkaStreams._drop_inherited)

    @property
    def address(self) -> str:
        return self.settings.address

    def local_folder(self, journal_id: str) -> Path:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        views = Path(os.environ.get("AGENT_JOURNAL_VIEWS") or state / "agent-journal")
        with explained(views):
            make_private_folder(views)
            return make_subfolder(views / journal_id)

    @property
    def admin(self) -> KafkaAdmin:
        return self._connected().admin

    def create(
        self,
        topic: str,
        partitions: int = 1,
        *,
        compact: bool = False,
        retention_ms: int | None = None,
    ) -> None:
        config = _COMPACT_CONFIG if compact else {}
        if retention_ms is not None:
            # Only whole segments are dropped, so none may stay open for long.
            segment_ms = min(retention_ms, _DAY_MS)
            config = config | {"retention.ms": str(retention_ms), "segment.ms": str(segment_ms)}
        self.admin.create(topic, partitions, config)

    def delete(self, topic: str) -> None:
        self.admin.delete(topic)

    def scrub(self) -> None:
        """Brokers remove deleted topics and compact the others in their own time."""

    def topics(self) -> list[str]:
        return [
            topic for topic in self.admin.topics() if topic not in (CLOCK.topic, ACTIVITY.topic)
        ]

    def append(
        self,
        partition: Partition,
        values: Sequence[bytes | None],
        key: bytes | None = None,
        *,
        sync: bool = True,
    ) -> list[Record] | None:
        appender = self._appender_for(partition)
        try:
            return appender.append(partition, values, key)
        except TooLarge:
            if appender.batch_bytes > BATCH_BYTES_SMALL:
                self._batch_bytes = BATCH_BYTES_SMALL
                appender.close()
                if len(values) > 1:
                    raise AppendUnconfirmed(
                        f"{partition.topic} refused a batch for its size."
                    ) from None
            raise
        except NoSuchTopic:
            if not self.ends([partition]):
                raise
            appender.close()  # it remembers an earlier topic of this name as deleted
            raise AppendUnconfirmed(f"{partition.topic} was not ready for writing.") from None

    def announce(self, partition: Partition, records: Sequence[Record]) -> None:
        with suppress(JournalError):
            if (announcer := self._announcer()) is not None:
                announcer.announce(partition, records)

    def activity(self) -> KafkaActivity:
        return KafkaActivity(self.settings, lambda: self.ends([ACTIVITY]).get(ACTIVITY))

    def read(self, partition: Partition, start: int = 0) -> Iterator[Record]:
        end = self._end(partition)
        if start >= end:
            return
        with self._reader() as reader:
            reader.follow({partition: start})
            try:
                while reader.position(partition) < end:
                    yield from self._next_records(reader, partition, end)
            finally:
                reader.drop([partition])

    def ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return self.admin.ends(partitions)

    def tail(self, *, prompt: bool = False) -> KafkaTail:
        self._connected()
        return KafkaTail(self.settings, PROMPT if prompt else STEADY)

    def join(self, group: str, topic: str) -> KafkaMembership:
        return KafkaMembership(self.settings, group, topic)

    def now_ms(self) -> int:
        if self._clock is None or time.monotonic() - self._clock[1] > CLOCK_CACHE_S:
            if not self.ends([CLOCK]):
                self.create(CLOCK.topic, retention_ms=CLOCK_RETENTION_MS)
            stored = self.append(CLOCK, [b""]) or list(self.read(CLOCK, self._end(CLOCK) - 1))
            if not stored:
                raise AppendUnconfirmed(
                    f"Kafka at {self.settings.servers} did not return a timestamp."
                )
            # The estimate lags the broker's clock, so a lease never seems to expire early.
            self._clock = (stored[0].time_ms, time.monotonic())
        broker_ms, at = self._clock
        return broker_ms + int((time.monotonic() - at) * 1000)

    def close(self) -> None:
        with self._lock:
            clients = self._clients
            if clients and clients.pid == os.getpid():
                self._clients = None
                for appender in clients.appenders.values():
                    appender.close()
                if clients.announcer is not None:
                    clients.announcer.close()
                while clients.idle_readers:
                    clients.idle_readers.pop().close()

    def _connected(self) -> _Clients:
        with self._lock:
            # A server written in C may fork without telling Python.
            if self._clients and self._clients.pid != os.getpid():
                abandon(self._clients)
                self._clients = None
            if self._clients is None:
                self._clients = _Clients(self.settings)
            return self._clients

    def _drop_inherited(self) -> None:
        abandon(self._clients)  # closing a client waits for threads that the child does not have
        self._clients = None
        self._lock = threading.RLock()

    def _appender_for(self, partition: Partition) -> KafkaAppender:
        with self._lock:
            appenders = self._connected().appenders
            first = appenders.get(0)
            is_busy = first and (first.waiting >= WAITING_MAX or first.topic_count >= TOPICS_MAX)
            number = hash(partition) % PRODUCERS_MAX if is_busy else 0
            if number not in appenders or not appenders[number].usable:
                appenders[number] = KafkaAppender(self.settings, self._batch_bytes)
            return appenders[number]

    def _announcer(self) -> Announcer | None:
        """None for a while after the topic could not be created."""
        with self._lock:
            clients = self._connected()
            if clients.announcer is None and time.monotonic() >= clients.announcer_due:
                clients.announcer_due = time.monotonic() + ANNOUNCER_RETRY_S
                if not self.ends([ACTIVITY]):
                    self.admin.create(ACTIVITY.topic, 1, ACTIVITY_CONFIG, is_durable=False)
                clients.announcer = Announcer(self.settings)
            return clients.announcer

    def _end(self, partition: Partition) -> int:
        if (end := self.ends([partition]).get(partition)) is None:
            raise NoSuchTopic(partition.topic)
        return end

    def _next_records(self, reader: KafkaTail, partition: Partition, end: int) -> list[Record]:
        deadline = time.monotonic() + REQUEST_WAIT_S
        while time.monotonic() < deadline:
            records = reader.poll(0.5).get(partition, [])
            if records or reader.position(partition) >= end:
                return records
            if self._end(partition) < end:  # deleted, and perhaps recreated, during the read
                raise NoSuchTopic(partition.topic)
        raise Unavailable(
            f"Kafka at {self.settings.servers} sent no records of {partition.topic} for "
            f"{REQUEST_WAIT_S} s: check the brokers, then run the command again."
        )

    @contextmanager
    def _reader(self) -> Iterator[KafkaTail]:
        """Connecting takes longer than most reads, so readers are kept for the next one."""
        idle = self._connected().idle_readers
        with self._lock:
            reader = idle.pop() if idle else KafkaTail(self.settings)
        try:
            yield reader
        finally:
            if len(idle) < IDLE_READERS_MAX:
                idle.append(reader)
            else:
                reader.close()
