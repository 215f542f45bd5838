"""The nesting depth limit for JSON values."""

from typing import Any

MAX_DEPTH = 32
"""The maximum nesting depth of trigger data and recipient attributes."""

CONTAINER_TYPES = (dict, list)


def exceeds_depth(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, CONTAINER_TYPES) else []
    while level and (limit := limit - 1) >= 0:
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, CONTAINER_TYPES)
        ]
    return bool(level)
