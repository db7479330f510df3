"""Cleaning up and taking turns, in ways that hold when a KeyboardInterrupt lands at any moment."""

import threading
import time
from collections.abc import Callable


def surely[Result](work: Callable[[], Result], then: Callable[[], None]) -> Result:
    """`work()`, followed by `then()` even if an interrupt lands in `then` itself. So `then` must bear repeating."""
    try:
        try:
            return work()
        finally:
            then()
    finally:
        then()


class Turns:
    """A lock that a thread may take again. Unlike `threading.RLock`, its release bears repeating."""

    def __init__(self) -> None:
        self._taken: dict[str, list[int]] = {}

    def run[Result](self, work: Callable[[], Result]) -> Result:
        """Call `work` once no other thread has its turn."""
        claim = [threading.get_ident()]  # equal to this thread's other claims, and identical to none

        def wait_and_work() -> Result:
            while self._taken.setdefault("by", claim) != claim:
                time.sleep(1e-4)
            return work()

        def release() -> None:
            if self._taken.get("by") is claim:
                del self._taken["by"]

        return surely(wait_and_work, release)
