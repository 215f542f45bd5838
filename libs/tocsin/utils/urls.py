"""URL syntax checks."""

from urllib.parse import urlsplit


def is_http_url(url: str) -> bool:
    """Return whether `url` is an absolute http or https URL with a host, a valid port and no spaces."""
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and " " not in url
        )
    except ValueError:
        return False
