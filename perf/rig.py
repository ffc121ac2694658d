"""What the scripts share: the binaries, the servers that they start, and the load client."""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from amqp import Refused

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
STOP_SECONDS = 60
MIB = 1 << 20
SYNC_FILE_BYTES = 8 * MIB

# What `leveret-bench --json` prints.
Report = dict[str, Any]


class Failure(Exception):
    """Ends a script with a message and no traceback."""


@dataclass(frozen=True)
class Address:
    """Where a load can be sent."""

    uri: str
    # The URI of the TLS listener, if there is one, and the file of the authority that signed its certificate.
    tls: tuple[str, Path] | None = None


def show_problems(log: Iterable[str]) -> None:
    """A broker logs at its default level, as it would in use. Its lines about each connection would bury the figures."""
    for line in log:
        if " INFO " not in line:
            sys.stderr.write(line)


class Server:
    """A process that names its URI in its first line."""

    def __init__(self, command: Sequence[object]) -> None:
        self.command = [str(word) for word in command]
        self.start()

    def start(self) -> None:
        self.spawn()
        self.read_addresses()

    def spawn(self) -> None:
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.log_reader = threading.Thread(target=show_problems, args=[self.process.stderr], daemon=True)
        self.log_reader.start()

    def read_addresses(self) -> None:
        """Waits until it is ready."""
        assert self.process.stdout
        uris = [word for word in self.process.stdout.readline().split() if "://" in word]
        if not uris:
            self.stop()
            raise Failure(f"{' '.join(self.command)} did not start")
        self.uri = uris[0]

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.process.send_signal(how)
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise Failure(f"{' '.join(self.command)} did not stop in {STOP_SECONDS} s") from None
        self.log_reader.join()

    def memory(self, field: str = "VmRSS") -> int:
        """Resident bytes, or their peak for `VmHWM`."""
        for line in Path(f"/proc/{self.process.pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
        raise Failure("the broker has exited")

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


class Broker(Server):
    def __init__(
        self,
        binary: Path,
        cores: str,
        data: Path,
        *,
        flags: Sequence[object] = (),
        wrapper: Sequence[object] = (),
        spare_core: int | None = None,
        ca: Path | None = None,
    ) -> None:
        """`wrapper` is a command that executes its arguments in the same process, as `prlimit` does. The threads that
        are not reactors run on `spare_core`, if there is one. `ca` signed the certificate of a TLS listener."""
        self.data, self.ca = data, ca
        own_flags = ["--amqp", "127.0.0.1:0", "--cores", cores, "--data-dir", data]
        allowed = cores if spare_core is None else f"{cores},{spare_core}"
        super().__init__([*wrapper, "taskset", "-c", allowed, binary, *own_flags, *flags])

    def read_addresses(self) -> None:
        super().read_addresses()
        assert self.process.stdout
        uris = [self.process.stdout.readline().split()[-1] for _ in range(2 if self.ca else 1)]
        by_scheme = {uri.split(":")[0]: uri for uri in uris}
        self.http = by_scheme["http"]
        self.address = Address(self.uri, (by_scheme["amqps"], self.ca) if self.ca else None)

    def request(self, path: str, body: object = None, method: str | None = None) -> bytes:
        return request(self.http + path, body, method)

    def disk(self) -> int:
        total = 0
        for directory, _, names in os.walk(self.data):
            for name in names:
                with suppress(FileNotFoundError):
                    total += Path(directory, name).stat().st_blocks * 512
        return total


@dataclass
class Rig:
    leveret: Path
    bench: Path
    broker_cores: str
    load_core: int
    scratch: Path | None
    # The cores that neither the broker nor the load has.
    free_cores: Sequence[int] = ()
    # A command that the load client is run under.
    load_wrapper: Sequence[str] = ()

    @property
    def spare_core(self) -> int:
        """The core for a broker's other threads, where they are not to share the reactor's."""
        return self.free_cores[0] if self.free_cores else self.load_core

    @property
    def crowd_core(self) -> int:
        """The core for clients whose only purpose is to disturb the broker."""
        return self.free_cores[-1] if self.free_cores else self.load_core

    def for_bystander(self) -> "Rig":
        """The rig for a load that must feel the spare core's work only by way of the broker.

        With no free core, the spare one is the load's. A load that stayed there would measure its own wait for the
        processor. So it moves to the reactor's core, at a priority so low that it runs only while the reactor sleeps.
        """
        if self.free_cores:
            return self
        return replace(self, load_core=min(core_set(self.broker_cores)), load_wrapper=["chrt", "--idle", "0"])

    @contextmanager
    def broker(self, binary: Path | None = None, *, tls: bool = False, spare_core: bool = False) -> Iterator[Broker]:
        with ExitStack() as directories:

            def directory() -> Path:
                return Path(directories.enter_context(tempfile.TemporaryDirectory(prefix="leveret-", dir=self.scratch)))

            config, ca = tls_config(directory()) if tls else (None, None)
            broker = Broker(
                binary or self.leveret,
                self.broker_cores,
                directory(),
                flags=["--config", config] if config else [],
                spare_core=self.spare_core if spare_core else None,
                ca=ca,
            )
            try:
                yield broker
            finally:
                broker.stop()

    @contextmanager
    def relay(self) -> Iterator[Server]:
        relay = Server(["taskset", "-c", self.broker_cores, self.bench, "relay"])
        try:
            yield relay
        finally:
            relay.stop()

    def load(self, uri: str, flags: str, *more: object) -> Report:
        command = [self.bench, "--uri", uri, "--cores", self.load_core, "--json", *flags.split(), *more]
        report: Report = json.loads(output([*self.load_wrapper, *command]))
        return report

    def sync_rate(self, size: int, seconds: float) -> float:
        """How often a second a bare loop writes `size` bytes and syncs them, on the broker's cores and file system.

        The file is written beforehand, as the broker's log is. A sync that made it grow would take longer.
        """
        with tempfile.TemporaryFile(dir=self.scratch, buffering=0) as file, pinned(core_set(self.broker_cores)):
            # Larger writes would make larger pages in the cache, and each sync would then have more to do.
            for _ in range(SYNC_FILE_BYTES // 4096):
                file.write(bytes(4096))
            os.fsync(file.fileno())
            record, count, began = os.urandom(size), 0, time.monotonic()
            while (elapsed := time.monotonic() - began) < seconds:
                os.pwrite(file.fileno(), record, count % (SYNC_FILE_BYTES // size) * size)
                os.fdatasync(file.fileno())
                count += 1
            return count / elapsed


def request(url: str, body: object = None, method: str | None = None, login: str = "guest:guest") -> bytes:
    """A GET to a broker's HTTP listener, or a POST of `body` as JSON. Bytes are sent as they are."""
    headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}", "Content-Type": "application/json"}
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with build_opener(ProxyHandler({})).open(
        Request(url, data, headers, method=method), timeout=STOP_SECONDS
    ) as answer:
        return bytes(answer.read())


def core_set(cores: str) -> set[int]:
    """The cores of a list such as 0,2-3."""
    try:
        ranges = [[int(end) for end in part.split("-")] for part in cores.split(",")]
    except ValueError:
        raise Failure(f"{cores!r} is not a list of cores, such as 0,2-3") from None
    return {core for ends in ranges for core in range(ends[0], ends[-1] + 1)}


@contextmanager
def pinned(cores: set[int]) -> Iterator[None]:
    """Moves the calling thread for a while."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def raise_descriptor_limit() -> None:
    _, descriptors_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors_max, descriptors_max))


def tls_config(directory: Path) -> tuple[Path, Path]:
    """Returns a config file for a TLS listener with a new RSA key of 2048 bits, and the file of its authority."""
    ca, ca_key, certificate, key = (directory / name for name in ("ca.pem", "ca.key", "server.pem", "server.key"))
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048"]
    output([*new, "-subj", "/CN=authority", "-addext", "keyUsage=keyCertSign", "-keyout", ca_key, "-out", ca])
    extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
    output([*new, "-subj", "/CN=broker", "-CA", ca, "-CAkey", ca_key, *extensions, "-keyout", key, "-out", certificate])
    config = directory / "leveret.toml"
    config.write_text(f"amqps = '127.0.0.1:0'\n[tls]\ncertificate = '{certificate}'\nkey = '{key}'\n")
    return config, ca


def output(command: Sequence[object]) -> str:
    """Runs a command to its end. On Ctrl-C it gets the time to remove what it declared."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            out, errors = process.communicate()
        except KeyboardInterrupt:
            process.communicate()
            raise
    if process.returncode:
        raise Failure(errors.strip() or f"{words[0]} ended with status {process.returncode}")
    return out


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    cores = sorted(os.sched_getaffinity(0))
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--leveret", type=Path, help="the broker's binary (default: build it)")
    flags.add_argument("--bench", type=Path, help="the load client's binary (default: build it)")
    flags.add_argument("--broker-cores", default=str(cores[0]), metavar="LIST", help="default: %(default)s")
    flags.add_argument("--load-core", type=int, default=cores[-1], metavar="CORE", help="default: %(default)s")
    flags.add_argument("--scratch", type=Path, metavar="DIR", help="where the broker's data goes (default: $TMPDIR)")
    return flags


def binary(given: Path | None, name: str) -> Path:
    """Builds the binary, unless one is given."""
    if given:
        return given.resolve()
    if subprocess.run(["cargo", "build", "--quiet", "--release", "--bin", name], cwd=ROOT, check=False).returncode:
        raise Failure(f"cannot build {name}")
    return TARGET / "release" / name


def prepare(flags: argparse.Namespace) -> Rig:
    """Builds what was not given, and moves this script to the load's core."""
    if flags.load_core not in os.sched_getaffinity(0):
        raise Failure(f"core {flags.load_core} does not exist or is not available")
    leveret, bench = binary(flags.leveret, "leveret"), binary(flags.bench, "leveret-bench")
    free_cores = sorted(os.sched_getaffinity(0) - core_set(flags.broker_cores) - {flags.load_core})
    os.sched_setaffinity(0, {flags.load_core})
    return Rig(
        leveret, bench, flags.broker_cores, flags.load_core, flags.scratch and flags.scratch.resolve(), free_cores
    )


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def run(main: Callable[[], None]) -> None:
    """Runs a script, so that SIGTERM too stops the servers that it started."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (Failure, Refused, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
