"""The message counts and the errors of one scenario."""

import sqlite3
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tocsin_cli.simulation.storage import DiskMap
from tocsin_events import ids
from tocsin_events.envelope import Envelope

SimulatedDecision = Literal["send", "hold", "digest", "skip", "fail", "depends"]
DELIVERED_DECISIONS = ("send", "hold", "digest")
_MAX_UNSAVED_COUNTS = 10_000


def build_trigger_id(trigger_number: int, event_number: int) -> str:
    """Return an id that sorts by `trigger_number`, and from which a message's event can be found."""
    return f"{ids.build_min_id(trigger_number)}{event_number:012x}"


def get_event_number(message_id: str) -> int:
    return int(ids.get_trigger_id(message_id)[-12:], 16)


class CountKey(NamedTuple):
    workflow: str
    channel: str
    decision: SimulatedDecision


@dataclass
class ErrorGroup:
    """The errors of one template, step or rule. The text and the event are those of the first."""

    text: str
    event_number: int
    count: int = 0


class ErrorCounter(dict[str, ErrorGroup]):
    def add(self, subject: str, text: str, event_number: int) -> None:
        self.setdefault(subject, ErrorGroup(text, event_number)).count += 1


class Results:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.counts: Counter[CountKey] = Counter()
        self.recipient_counts: DiskMap[tuple[str], int] = DiskMap(database)
        self._unsaved_counts: Counter[str] = Counter()
        self.render_errors = ErrorCounter()
        self.other_errors = ErrorCounter()

    def count_message(self, envelope: Envelope, decision: SimulatedDecision) -> None:
        self.counts[CountKey(envelope.workflow, envelope.channel, decision)] += 1
        if decision in DELIVERED_DECISIONS:
            self._unsaved_counts[envelope.recipient] += 1
            if len(self._unsaved_counts) == _MAX_UNSAVED_COUNTS:
                self.flush()

    def flush(self) -> None:
        """Bring `recipient_counts` up to date."""
        for recipient, count in self._unsaved_counts.items():
            self.recipient_counts[recipient,] = self.recipient_counts.get((recipient,), 0) + count
        self._unsaved_counts.clear()

    def count_denial(self, envelope: Envelope, status: str, reason: str | None) -> None:
        self.count_message(envelope, "fail" if status == "failed" else "skip")
        if status == "failed":
            subject = f"workflows.{envelope.workflow}, step {envelope.step}"
            self.other_errors.add(subject, reason or "", get_event_number(envelope.id))
