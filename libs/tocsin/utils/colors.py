"""Color calculations for choosing readable text colors."""


def compute_relative_luminance(color: str) -> float:
    """Return the WCAG 2 relative luminance of `color` (`#RRGGBB`), from 0 for black to 1 for white."""
    red, green, blue = (_linearize_srgb(byte / 255) for byte in bytes.fromhex(color[1:]))
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def _linearize_srgb(component: float) -> float:
    return component / 12.92 if component <= 0.04045 else float(((component + 0.055) / 1.055) ** 2.4)
