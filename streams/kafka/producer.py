"""Acknowledged appends from many threads through one Kafka producer."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, KafkaError, KafkaException, Message, Producer

from agent_journal.schemas.base import Record
from agent_journal.schemas.errors import JournalError
from agent_journal.streams.kafka.config import (
    APPEND_TIMEOUT_MS,
    CONNECT_WAIT_S,
    KafkaSettings,
    explain,
    new_client,
)
from agent_journal.streams.protocol import AppendUnconfirmed, NoSuchTopic, Partition, TooLarge

# A producer keeps state for every topic that it has written, even a deleted one, and gets slower
# with each. So it is replaced once this many of its topics have been idle for this long.
IDLE_TOPICS_MAX = 200
IDLE_AFTER_S = 15.0
# A thread that was handed this appender just before it closed must still get its reports.
LINGER_S = 1.0

_TOO_LARGE = {KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE}
_MISSING = {
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
}


class _Delivery:
    """Collects the delivery reports of one append."""

    def __init__(self, expected: int) -> None:
        self._complete = threading.Event()
        self.reports: list[tuple[KafkaError | None, Message]] = []
        self._expected = expected

    def report(self, error: KafkaError | None, message: Message) -> None:
        self.reports.append((error, message))
        if len(self.reports) == self._expected:
            self._complete.set()

    def wait(self, timeout_s: float) -> bool:
        return not self._expected or self._complete.wait(timeout_s)


class KafkaAppender:
    """A shared producer. One thread polls it, as `flush()` would wait for all callers."""

    def __init__(self, settings: KafkaSettings, batch_bytes: int) -> None:
        self._settings = settings
        self.batch_bytes = batch_bytes
        config = settings.producer() | {"batch.size": batch_bytes}
        self._producer = new_client(settings, Producer, config)
        self._closed_at: float | None = None
        self._awaited: set[_Delivery] = set()
        self._written_at: dict[str, float] = {}
        threading.Thread(target=self._poll, name="kafka-reports", daemon=True).start()
        # Once it has metadata the producer gets its id at once, and not half a second later.
        with suppress(KafkaException):
            self._producer.list_topics(settings.full_name("schemas"), timeout=CONNECT_WAIT_S)

    @property
    def usable(self) -> bool:
        return self._closed_at is None

    @property
    def waiting(self) -> int:
        """How many appends are in progress."""
        return len(self._awaited)

    @property
    def topic_count(self) -> int:
        """How many topics it has written."""
        return len(self._written_at)

    def append(
        self, partition: Partition, values: Sequence[bytes | None], key: bytes | None
    ) -> list[Record] | None:
        topic = self._settings.full_name(partition.topic)
        delivery = _Delivery(len(values))
        self._record_use(topic)
        try:
            for value in values:
                self._producer.produce(
                    topic, value, key, partition=partition.number, on_delivery=delivery.report
                )
        except KafkaException as error:
            raise self._failure(topic, error.args[0]) from None
        except BufferError:
            raise AppendUnconfirmed(f"Too much is waiting to be sent to {topic}.") from None
        if not self._await(delivery):
            self.close()
            raise AppendUnconfirmed(
                f"Kafka at {self._settings.servers} did not answer for {topic}."
            )
        records = []
        for (error, message), value in zip(delivery.reports, values, strict=True):
            if error is not None:
                raise self._failure(topic, error)
            offset = message.offset()
            clock, time_ms = message.timestamp()
            # Older versions of Redpanda do not report their timestamp, so it must be read back.
            if offset is not None and offset >= 0 and clock == TIMESTAMP_LOG_APPEND_TIME:
                records.append(Record(offset, time_ms, value, key))
        return records if len(records) == len(values) else None

    def close(self) -> None:
        self._closed_at = self._closed_at or time.monotonic()

    def _await(self, delivery: _Delivery) -> bool:
        self._awaited.add(delivery)
        try:
            return delivery.wait(2 * APPEND_TIMEOUT_MS / 1000)
        finally:
            self._awaited.discard(delivery)

    def _record_use(self, topic: str) -> None:
        now = time.monotonic()
        is_new = topic not in self._written_at
        self._written_at[topic] = now
        if is_new:
            idle = sum(now - at > IDLE_AFTER_S for at in self._written_at.copy().values())
            if idle > IDLE_TOPICS_MAX:
                self.close()

    def _has_expired(self) -> bool:
        closed_at = self._closed_at
        return closed_at is not None and time.monotonic() - closed_at > LINGER_S

    def _failure(self, topic: str, error: KafkaError) -> JournalError:
        if error.code() in _TOO_LARGE:
            return TooLarge(f"{topic} refused a record for its size: raise max.message.bytes.")
        if error.code() in _MISSING:
            return NoSuchTopic(topic)
        explained = explain(self._settings, f"write to {topic}", error)
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return explained
        # A report can hide that the producer has failed permanently, so replace it to be safe.
        if error.code() != KafkaError._MSG_TIMED_OUT:
            self.close()
        return AppendUnconfirmed(str(explained))

    def _poll(self) -> None:
        while not self._has_expired() or len(self._producer):
            try:
                self._producer.poll(0.2)
            except KafkaException:
                self.close()
