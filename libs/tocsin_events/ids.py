"""Time-ordered ids. The id of a run or a message has the trigger id as its prefix.

    trigger  0019f3c2a81b7e4d90c1a2f6b3
    run      0019f3c2a81b7e4d90c1a2f6b3-5be01c77a2d94f10
    message  0019f3c2a81b7e4d90c1a2f6b3-5be01c77a2d94f10-02

A redelivered event therefore derives the same ids, and one primary key range contains all rows of a trigger.
"""

import secrets
import time
from hashlib import blake2b

TRIGGER_ID_LENGTH = 26
RUN_ID_LENGTH = 43
_TIMESTAMP_LENGTH = 14


def get_current_timestamp() -> int:
    """Return the real time in microseconds. The test clock is ignored, because the result orders changes."""
    return time.time_ns() // 1000


def build_min_id(timestamp: int) -> str:
    """Return the lower bound of all ids generated at or after `timestamp`. Earlier ids sort before it."""
    return f"{timestamp:014x}"


def generate_id() -> str:
    return build_min_id(get_current_timestamp()) + secrets.token_hex(6)


def get_id_timestamp(id: str) -> int:
    return int(id[:_TIMESTAMP_LENGTH], 16)


def derive_id(origin: str, purpose: str) -> str:
    """Return a deterministic trigger id with the timestamp of the id `origin`, for example for a digest."""
    return origin[:_TIMESTAMP_LENGTH] + blake2b(f"{origin}/{purpose}".encode(), digest_size=6).hexdigest()


def build_run_id(trigger_id: str, recipient: str) -> str:
    return f"{trigger_id}-{blake2b((trigger_id + recipient).encode(), digest_size=8).hexdigest()}"


def build_message_id(run_id: str, step_index: int) -> str:
    return f"{run_id}-{step_index:02}"


def get_trigger_id(id: str) -> str:
    return id[:TRIGGER_ID_LENGTH]


def get_run_id(message_id: str) -> str:
    return message_id[:RUN_ID_LENGTH]


def get_step_index(message_id: str) -> int:
    return int(message_id[RUN_ID_LENGTH + 1 :])


def get_id_range(prefix: str) -> tuple[str, str]:
    """Return bounds, in the C collation, that contain the id `prefix` and all ids derived from it."""
    return prefix, prefix + "."
