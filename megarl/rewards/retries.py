"""Which errors of a judge or a reward server are retried, and after how long."""

from contextlib import suppress

import urllib3

ATTEMPTS = 3


class Outage(Exception):
    """No connection, a 429 or a 5xx. `retry_after` is the reply's Retry-After header."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.retry_after = retry_after

    def pause(self, attempt: int, first_pause: float, budget: float) -> float:
        """Return the seconds to wait after this attempt, counted from 1. All pauses together stay below `budget`."""
        seconds = first_pause * attempt**2
        with suppress(urllib3.exceptions.InvalidHeader):
            seconds = max(seconds, urllib3.Retry().parse_retry_after(self.retry_after))
        return min(seconds, budget * attempt / (ATTEMPTS + 1))


def is_outage(status: int) -> bool:
    return status == 429 or status >= 500
