"""Updates the channel lists in the Compose file and the Helm chart from the channel registry.

The rest of each file is maintained by hand and is left unchanged.
"""

import json
import re
from pathlib import Path

from tocsin.models.channels import SENDER_CHANNELS

_ROOT = Path(__file__).parents[2]

# The Compose service `sender-hooks` handles every channel that is not listed here.
_COMPOSE_SENDERS = {"sender-email": ("email",), "sender-mobile": ("sms", "whatsapp", "push", "web_push")}


def _replace_after(text: str, prefix_pattern: str, old_pattern: str, replacement: str) -> str:
    """Replace the text that matches `old_pattern` after the only match of `prefix_pattern`."""
    pattern = re.compile(f"({prefix_pattern}){old_pattern}", re.MULTILINE)
    updated_text, match_count = pattern.subn(lambda match: match[1] + replacement, text)
    if match_count != 1:
        raise ValueError(f"expected one match of {pattern.pattern!r}, found {match_count}")
    return updated_text


def build_compose_file() -> str:
    assigned_channels = {channel for channels in _COMPOSE_SENDERS.values() for channel in channels}
    other_channels = tuple(channel for channel in SENDER_CHANNELS if channel not in assigned_channels)
    text = (_ROOT / "docker-compose.yml").read_text()
    for service, channels in (_COMPOSE_SENDERS | {"sender-hooks": other_channels}).items():
        prefix_pattern = rf"^  {service}:\n(?:    .*\n)*?    command: \[serve, sender, --channels, "
        text = _replace_after(text, prefix_pattern, r"[^\]]*", json.dumps(",".join(channels)))
    return text


def build_helm_values() -> str:
    text = (_ROOT / "deploy/helm/values.yaml").read_text()
    entries = "".join(f"  {channel}: {{}}\n" for channel in SENDER_CHANNELS)
    return _replace_after(text, r"^senders:\n", r"(?:  .*\n)*", entries)


def build_helm_schema() -> str:
    text = (_ROOT / "deploy/helm/values.schema.json").read_text()
    return _replace_after(text, r'"senders": \{[^\[]*"enum": ', r"\[[^\]]*\]", json.dumps(SENDER_CHANNELS))
