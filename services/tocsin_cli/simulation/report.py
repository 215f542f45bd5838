"""The comparison of two scenarios, as Markdown for a pull request or as JSON."""

import heapq
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from tocsin.models.base import Json
from tocsin_cli.simulation.event_log import EventLog
from tocsin_cli.simulation.results import (
    DELIVERED_DECISIONS,
    CountKey,
    ErrorCounter,
    Results,
    SimulatedDecision,
)
from tocsin_cli.terminal import escape_control_characters, format_count

_TOP_RECIPIENT_COUNT = 10
_MAX_CELL_LENGTH = 300
_DECISION_ORDER = get_args(SimulatedDecision)
_COUNT_HEADERS = ("Current", "Proposed", "Change")
_LEGEND = {
    "hold": "sent later",
    "digest": "sent in a digest",
    "fail": "a template or an expression fails",
    "depends": "decided by a fetch, a read, a provider or an awaited event",
}


def _format_code(text: str) -> str:
    """Return `text` as a code span for a table cell, in which no markup, link or mention is active."""
    text = escape_control_characters(text if len(text) <= _MAX_CELL_LENGTH else f"{text[:_MAX_CELL_LENGTH]}…")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{text.replace('|', r'\|')}{padding}{fence}"


def _format_counts(current: int, proposed: int) -> list[str]:
    return [f"{current:,}", f"{proposed:,}", f"{proposed - current:+,}" if proposed != current else ""]


def _format_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Pad the cells, so that the table is also readable in a terminal."""
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    alignments = [">" if header in _COUNT_HEADERS else "<" for header in headers]
    rule = [
        "-" * (width - 1) + (":" if side == ">" else "-")
        for width, side in zip(widths, alignments, strict=True)
    ]
    row_format = " | ".join(f"{{:{side}{width}}}" for side, width in zip(alignments, widths, strict=True))
    return "\n".join(f"| {row_format.format(*row)} |" for row in (headers, rule, *rows))


def _get_sort_key(key: CountKey) -> tuple[str, str, int]:
    return key.workflow, key.channel, _DECISION_ORDER.index(key.decision)


def _count_delivered(results: Results) -> int:
    return sum(count for key, count in results.counts.items() if key.decision in DELIVERED_DECISIONS)


@dataclass
class Report:
    events: EventLog
    current: Results
    proposed: Results
    show_events: bool

    def to_json(self) -> Json:
        return {
            name: [
                key._asdict() | {"count": results.counts[key]}
                for key in sorted(results.counts, key=_get_sort_key)
            ]
            for name, results in (("current", self.current), ("proposed", self.proposed))
        }

    def iter_sections(self) -> Iterator[str]:
        yield "### Notification simulation"
        yield self._format_summary()
        yield from self._format_messages()
        yield from self._format_recipients()
        yield from self.iter_error_sections()

    def _format_summary(self) -> str:
        if not (time_range := self.events.get_time_range()):
            return "There are no events to replay."
        events = format_count(self.events.count_events("proposed"), "event")
        first, last = (f"{time:%Y-%m-%d %H:%M}" for time in time_range)
        text = f"Replayed {events} {f'at {first}' if first == last else f'from {first} to {last}'} UTC."
        if not (self.current.counts or self.proposed.counts):
            return f"{text} They cause no message."
        current, proposed = _count_delivered(self.current), _count_delivered(self.proposed)
        text += f" Recipients would get {format_count(proposed, 'message')}"
        if self.current.counts == self.proposed.counts:
            return f"{text}. No count changes."
        return f"{text}, instead of {current:,}." if current != proposed else f"{text}, as they do now."

    def _format_messages(self) -> Iterator[str]:
        current, proposed = self.current.counts, self.proposed.counts
        if not (keys := current.keys() | proposed.keys()):
            return
        changed = {key.workflow for key in keys if current[key] != proposed[key]}
        rows = [
            [
                _format_code(key.workflow),
                key.channel,
                key.decision,
                *_format_counts(current[key], proposed[key]),
            ]
            for key in sorted(keys, key=lambda key: (key.workflow not in changed, _get_sort_key(key)))
        ]
        yield _format_table(["Workflow", "Channel", "Decision", *_COUNT_HEADERS], rows)
        decisions = {key.decision for key in keys}
        if legend := [f"`{name}`: {text}." for name, text in _LEGEND.items() if name in decisions]:
            yield " ".join(legend)

    def _format_recipients(self) -> Iterator[str]:
        counts = self.proposed.recipient_counts.iter_items()
        rows = [
            [_format_code(key[0]), *_format_counts(self.current.recipient_counts.get(key, 0), count)]
            for key, count in heapq.nlargest(_TOP_RECIPIENT_COUNT, counts, key=lambda item: item[1])
        ]
        if rows:
            yield "#### Recipients with the most messages"
            yield _format_table(["Recipient", *_COUNT_HEADERS], rows)

    def iter_error_sections(self) -> Iterator[str]:
        current, proposed = self.current, self.proposed
        yield from self._format_errors(
            "Templates that fail to render", "Template", current.render_errors, proposed.render_errors
        )
        yield from self._format_errors(
            "Other errors", "Location", current.other_errors, proposed.other_errors
        )

    def _format_errors(
        self, title: str, header: str, current: ErrorCounter, proposed: ErrorCounter
    ) -> Iterator[str]:
        rows, samples = [], {}
        for subject, group in sorted((current | proposed).items()):
            counts = (errors[subject].count if subject in errors else 0 for errors in (current, proposed))
            sample = self.events.get_event(group.event_number)
            description = sample.location
            if sample.event:
                description += f" ({sample.event.type}, id {sample.event.id})"
                samples[sample.number] = sample.event.model_dump_json(exclude_none=True, ensure_ascii=True)
            rows.append(
                [
                    _format_code(subject),
                    *_format_counts(*counts),
                    _format_code(group.text),
                    _format_code(description),
                ]
            )
        if rows:
            yield f"#### {title}"
            yield _format_table([header, *_COUNT_HEADERS, "First error", "Sample event"], rows)
        if samples and self.show_events:
            yield "\n".join(["```json", *samples.values(), "```"])
