"""Ways to slow a broker down, by the library in delays.c."""

import subprocess
from pathlib import Path


class Delays:
    """A broker needs `env`. Its disk is slow while the file `slow_disk` exists."""

    def __init__(self, folder):
        library, self.slow_disk = folder / "delays.so", folder / "slow-disk"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        self.env = {"LD_PRELOAD": str(library), "SLOW_DISK": str(self.slow_disk)}
