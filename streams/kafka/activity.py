"""The `activity` topic: short-lived copies of the records that writers have just appended.

A fetch costs by the number of partitions that it names, so following thousands of topics is slow
even when they are quiet. Following this one topic costs only by the records. Copies are sent
without waiting, and can be lost: each record's own topic stays the only truth.
"""

import atexit
import os
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from confluent_kafka import KafkaException, Producer

from agent_journal.schemas.base import Record
from agent_journal.streams.kafka.config import KafkaSettings, new_client
from agent_journal.streams.kafka.consumer import KafkaTail, Pace
from agent_journal.streams.protocol import Growth, Partition

ACTIVITY = Partition("activity")
ACTIVITY_CONFIG = {"retention.ms": "600000", "segment.ms": "600000"}
# Of a larger append only the last offset is sent, and readers fetch it from its own topic.
COPIED_BYTES_MAX = 64 * 1024
# Failed copies stay in the producer's queue until it is polled, which is done at this length.
POLL_AT_QUEUED = 50
FLUSH_WAIT_S = 1.0
LOOK_FOR_TOPIC_EVERY_S = 0.5
NEXT_FETCH_WAIT_S = 0.05

_PACE = Pace(least_ms=10, per_partition_ms=0, quiet_ms=500)
_HEADER = struct.Struct(">iqq")  # the record's partition, offset and time; the key is its topic
_PRODUCER = {
    "acks": 1,
    "enable.idempotence": False,
    "linger.ms": 20,
    "queue.buffering.max.kbytes": 8192,
    "delivery.report.only.error": True,
}


class Announcer:
    """Sends the copies. It has a connection of its own, so that no append waits behind one."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._topic = settings.full_name(ACTIVITY.topic)
        self._producer = new_client(settings, Producer, settings.producer() | _PRODUCER)
        self._pid = os.getpid()
        atexit.register(self.close)  # a command exits right after its append

    def announce(self, partition: Partition, records: Sequence[Record]) -> None:
        if sum(len(record.value or b"") for record in records) > COPIED_BYTES_MAX:
            records = [records[-1]._replace(value=None)]
        with suppress(KafkaException, BufferError):
            for offset, time_ms, value, _ in records:
                copy = _HEADER.pack(partition.number, offset, time_ms) + (value or b"")
                self._producer.produce(self._topic, copy, partition.topic.encode(), partition=0)
        if len(self._producer) > POLL_AT_QUEUED:
            with suppress(KafkaException):
                self._producer.poll(0)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:  # in a forked child the producer has no threads
            self._producer.flush(FLUSH_WAIT_S)


class KafkaActivity:
    """Reads the copies from now on."""

    def __init__(self, settings: KafkaSettings, end_offset: Callable[[], int | None]) -> None:
        self._end_offset = end_offset
        end = end_offset()
        self._tail = KafkaTail(settings, _PACE)
        self._look_again_at = time.monotonic() if end is None else None
        if end is not None:
            self._tail.follow({ACTIVITY: end})

    def poll(self, timeout_s: float) -> dict[Partition, Growth]:
        self._follow_once_created()
        found: dict[Partition, Growth] = {}
        for copy in self._next_copies(timeout_s):
            if not (copy.key and copy.value and len(copy.value) >= _HEADER.size):
                continue
            number, offset, time_ms = _HEADER.unpack_from(copy.value)
            partition = Partition(copy.key.decode(errors="replace"), number)
            end, records = found.get(partition) or Growth(0, [])
            if value := copy.value[_HEADER.size :]:
                records.append(Record(offset, time_ms, value))
            found[partition] = Growth(max(end, offset + 1), records)
        return found

    def close(self) -> None:
        self._tail.close()

    def _next_copies(self, timeout_s: float) -> list[Record]:
        """The client fetches only when its queue is empty, so newer copies may follow."""
        waiting = self._tail.poll(0).get(ACTIVITY, [])
        wait_s = min(timeout_s, NEXT_FETCH_WAIT_S) if waiting else timeout_s
        return waiting + self._tail.poll(wait_s).get(ACTIVITY, [])

    def _follow_once_created(self) -> None:
        """The first writer creates the topic, because a reader may lack the right to."""
        if self._look_again_at is not None and time.monotonic() >= self._look_again_at:
            self._look_again_at = time.monotonic() + LOOK_FOR_TOPIC_EVERY_S
            if self._end_offset() is not None:
                self._look_again_at = None
                self._tail.follow({ACTIVITY: 0})
