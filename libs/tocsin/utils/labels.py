"""Display names for identifiers."""


def format_label(name: str) -> str:
    """Convert an identifier to a label, such as `quiet_hours` to "Quiet hours"."""
    spaced = name.replace("_", " ").replace("-", " ")
    return spaced[:1].upper() + spaced[1:]
