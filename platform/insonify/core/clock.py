"""The time source of queues and leases. Tests inject a clock that they advance themselves."""

import time


class Clock:
    def get_time(self) -> float:
        """Return monotonic seconds."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


SYSTEM_CLOCK = Clock()
