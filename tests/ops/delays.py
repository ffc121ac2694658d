"""Ways to slow a broker down, by the library in delays.c."""

import subprocess
from contextlib import contextmanager
from pathlib import Path


class Delays:
    """A broker needs `env`. Its disk is slow while the file `slow_disk` exists."""

    def __init__(self, folder):
        library, self.slow_disk, self._held_disk = folder / "delays.so", folder / "slow-disk", folder / "held-disk"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        self.env = {"LD_PRELOAD": str(library), "SLOW_DISK": str(self.slow_disk), "HELD_DISK": str(self._held_disk)}

    @contextmanager
    def holding_syncs(self):
        """No sync ends meanwhile. Gives a function that tells whether one has begun."""
        self._held_disk.touch()
        try:
            yield lambda: self._held_disk.stat().st_size > 0
        finally:
            self._held_disk.unlink()
