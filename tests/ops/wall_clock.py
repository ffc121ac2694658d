"""A wall clock that a test can set. libfaketime shows it to the broker's process alone."""

import time
from pathlib import Path

HOUR = 3600
# Times are compared this loosely, in seconds, since a wrong one is wrong by hours.
SLACK = 600


class WallClock:
    def __init__(self, folder):
        libraries = list(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        assert libraries, "install the package libfaketime"
        self.path = folder / "faketime"
        self.env = {
            "LD_PRELOAD": str(libraries[0]),
            "FAKETIME_TIMESTAMP_FILE": str(self.path),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        self.set(0)

    def start(self, start, *arguments):
        """Has `start` start a broker that goes by this clock."""
        broker = start(*arguments, env=self.env)
        # The library has these open by now, and leaves them if its process is killed. The order matters: a later process
        # with the same id would fail if it found the first without the second.
        for name in ("faketime_shm", "sem.faketime_sem"):
            Path(f"/dev/shm/{name}_{broker.process.pid}").unlink(missing_ok=True)
        return broker

    def set(self, hours):
        """Sets it this far from the true time. The broker never sees half a file."""
        self.offset = hours * HOUR
        draft = self.path.with_suffix(".new")
        draft.write_text(f"{self.offset:+}\n")
        draft.replace(self.path)

    def shows(self, seconds, ahead=0):
        return abs(time.time() + self.offset + ahead - seconds) < SLACK
