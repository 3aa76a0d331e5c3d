"""Reading Kafka partitions, alone or as a member of a group."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from agent_journal.schemas.base import Record
from agent_journal.schemas.errors import UsageError
from agent_journal.streams.forks import abandon, reset_in_child
from agent_journal.streams.kafka.config import KafkaSettings, explain, new_client, refresh_metadata
from agent_journal.streams.protocol import Partition

BATCH_RECORDS = 2000
PAUSE_MS_MAX = 1000
# A client keeps state for every topic that it has read, even a deleted one, and gets slower with
# each. So it is replaced once it has dropped this many.
DROPPED_MAX = 500
MEMBERSHIP_CACHE_S = 0.5
SESSION_TIMEOUT_MS = 6000  # the least that brokers allow by default

_FATAL = {KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED}


class Pace(NamedTuple):
    """How long a tail waits between fetches.

    The cost of a fetch depends on the number of partitions, and not of records. The wait grows with
    the partitions, so a large fleet costs a broker no more than a small one.
    """

    least_ms: int
    per_partition_ms: float
    quiet_ms: int = 0
    """The broker may hold a fetch this long for a record. New partitions wait behind it."""


PROMPT = Pace(8, 0.15)
STEADY = Pace(40, 0.8)
UNPACED = Pace(5, 0)


class KafkaTail:
    """Follows partitions by assignment, outside any group."""

    def __init__(self, settings: KafkaSettings, pace: Pace = UNPACED) -> None:
        """`position` is exact only with `UNPACED`."""
        self._settings = settings
        self._pace = pace
        self._followed: dict[tuple[str | None, int | None], Partition] = {}
        self._next: dict[Partition, int] = {}
        self._connect()
        reset_in_child(self, _drop_inherited)

    def follow(self, starts: dict[Partition, int]) -> None:
        self.drop(starts)
        self._followed |= {self._kafka_partition(each): each for each in starts}
        self._next |= starts
        if not self._replace_client_if_due():
            self._assign(starts)

    def drop(self, partitions: Iterable[Partition]) -> None:
        if dropped := [each for each in partitions if each in self._next]:
            self._consumer.incremental_unassign(
                [TopicPartition(*self._kafka_partition(p)) for p in dropped]
            )
            for partition in dropped:
                del self._next[partition], self._followed[self._kafka_partition(partition)]

    def poll(self, timeout_s: float) -> dict[Partition, list[Record]]:
        self._replace_client_if_due()
        # consume() waits out its whole time unless the batch fills, so it only drains.
        if (first := self._consumer.poll(timeout_s)) is None:
            return {}
        batch: dict[Partition, list[Record]] = {}
        for message in (first, *self._consumer.consume(BATCH_RECORDS, 0)):
            _check(self._settings, message)
            partition = self._followed.get((message.topic(), message.partition()))
            if partition is None or (offset := message.offset()) is None:
                continue
            if offset < self._next[partition]:
                continue
            if (error := message.error()) is None:
                record = Record(offset, message.timestamp()[1], message.value(), message.key())
                batch.setdefault(partition, []).append(record)
                self._next[partition] = offset + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                self._next[partition] = offset  # the last records may have been compacted away
        return batch

    def position(self, partition: Partition) -> int:
        """Every record before this offset has been delivered."""
        return self._next[partition]

    def close(self) -> None:
        self._consumer.close()

    def _connect(self) -> None:
        self._pause_ms = self._wanted_pause_ms()
        self._ever_assigned = set[Partition]()
        wait_ms = max(self._pause_ms, self._pace.quiet_ms)
        config = self._settings.consumer("reader", fetch_wait_ms=wait_ms)
        if self._pace is not UNPACED:
            config |= {
                "queued.min.messages": 1,
                "fetch.queue.backoff.ms": self._pause_ms,
                "enable.partition.eof": False,
            }
        self._consumer = new_client(self._settings, Consumer, config)

    def _assign(self, starts: dict[Partition, int]) -> None:
        places = [
            TopicPartition(*self._kafka_partition(each), start) for each, start in starts.items()
        ]
        self._consumer.incremental_assign(places)
        topics = list({place.topic for place in places})
        # Answers queue behind the fetch in flight, so a paced tail waits only to connect.
        awaited = len(topics) if self._pace is UNPACED else 0 if self._ever_assigned else 1
        refresh_metadata(self._consumer, topics[:awaited])
        refresh_metadata(self._consumer, topics[awaited:], wait=False)
        self._ever_assigned.update(starts)

    def _replace_client_if_due(self) -> bool:
        """A client can neither forget a topic nor change its pace, so it is replaced."""
        dropped = len(self._ever_assigned) - len(self._next)
        ratio = self._wanted_pause_ms() / self._pause_ms
        if dropped <= max(DROPPED_MAX, len(self._next)) and 1 / 3 < ratio < 1.5:
            return False
        old_client = self._consumer
        self._connect()
        self._assign(self._next)
        old_client.close()
        return True

    def _wanted_pause_ms(self) -> int:
        least_ms, per_partition_ms, _ = self._pace
        return min(PAUSE_MS_MAX, max(least_ms, round(per_partition_ms * len(self._next))))

    def _kafka_partition(self, partition: Partition) -> tuple[str, int]:
        return self._settings.full_name(partition.topic), partition.number


class KafkaMembership:
    """Uses a consumer group only to assign partitions. The records are read elsewhere."""

    def __init__(self, settings: KafkaSettings, group: str, topic: str) -> None:
        self._settings = settings
        config = settings.consumer(f"group.{group}", fetch_wait_ms=500) | {
            "auto.offset.reset": "latest",
            "session.timeout.ms": SESSION_TIMEOUT_MS,
            "heartbeat.interval.ms": 500,
            "partition.assignment.strategy": "cooperative-sticky",
        }
        self._consumer = new_client(settings, Consumer, config)
        self._consumer.subscribe([settings.full_name(topic)])
        self._owned: set[int] = set()
        self._due = 0.0
        reset_in_child(self, _drop_inherited)

    def owned(self) -> set[int]:
        if time.monotonic() >= self._due:
            for message in self._consumer.consume(BATCH_RECORDS, 0):
                _check(self._settings, message)
            assigned = self._consumer.assignment()
            self._owned = {place.partition for place in assigned}
            # The records are not needed here, and fetching them would load the broker.
            self._consumer.pause(assigned)
            # A member that has nothing may be in the middle of joining.
            self._due = time.monotonic() + (MEMBERSHIP_CACHE_S if assigned else 0)
        return self._owned

    def close(self) -> None:
        self._consumer.close()


class _InheritedConsumer:
    """Replaces a consumer in a forked child, where it would never receive anything."""

    def close(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise UsageError("A read from Kafka cannot continue across a fork: start it in the child.")


def _drop_inherited(reader: KafkaTail | KafkaMembership) -> None:
    abandon(reader._consumer)
    reader._consumer = cast(Consumer, _InheritedConsumer())


def _check(settings: KafkaSettings, message: Message) -> None:
    """The client recovers from most errors by itself; raise the ones that it cannot."""
    if (error := message.error()) is not None and (error.fatal() or error.code() in _FATAL):
        raise explain(settings, f"read {message.topic()}", error)
