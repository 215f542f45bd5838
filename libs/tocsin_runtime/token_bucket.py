"""The token bucket that implements tenant and provider rate limits."""


class TokenBucket:
    """A token bucket whose only persistent state is one timestamp, so that replicas can share it in a row.

    The caller locks the row, builds a bucket, consumes tokens and stores `next_token_at` or `full_at`. The
    bucket gains one token every `interval` seconds. While idle, it accumulates up to `1 + burst_seconds /
    interval` tokens. Timestamps are Unix seconds on the database's clock.
    """

    __slots__ = ("_burst_seconds", "_interval", "_now", "is_modified", "wait_seconds")

    def __init__(self, interval: float, burst_seconds: float, next_token_at: float, now: float) -> None:
        self._interval = interval
        self._burst_seconds = burst_seconds
        self._now = now
        # Relative to `now`, because repeated additions to a Unix timestamp accumulate rounding errors.
        self.wait_seconds = max(next_token_at - now, -burst_seconds)
        """The time until the next token. Zero or negative if a token is available."""
        self.is_modified = False

    @property
    def next_token_at(self) -> float:
        return self._now + self.wait_seconds

    @property
    def full_at(self) -> float:
        return self._now + (self.wait_seconds + self._burst_seconds)

    def count_tokens(self, within_seconds: float = 0) -> int:
        """Return how many tokens are available now or become available in the next `within_seconds`."""
        return max(0, int((within_seconds - self.wait_seconds) // self._interval) + 1)

    def consume_tokens(self, count: int) -> None:
        """Remove `count` tokens. Consuming more than are available delays the next token accordingly."""
        self.wait_seconds += count * self._interval
        self.is_modified = True
