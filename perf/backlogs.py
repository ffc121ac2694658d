#!/usr/bin/env python3
"""Builds backlogs of many shapes, each on a new broker, and checks memory, punctuality and stalls against targets."""

import argparse
import json
import random
import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from urllib.error import HTTPError

import amqp
import bulk
import rig
from bulk import template
from rig import MIB, Broker, Failure, Rig
from trial import Figure, Trial

# The cgroup also has to hold the kernel's memory for the broker, and some of the page cache.
CGROUP_OVER_LIMIT = 1.2
DIVISORS = {"tenth": 10, "full": 1}
COLUMNS = ["Peak memory", "Blocked", "Memory after", "Longest turn"]
DELAYED_FANOUT = amqp.declare_exchange("x", "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
FANOUT = amqp.declare_exchange("x", "fanout", durable=True)
DEAD_LETTERING = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead0"}

Steps = Callable[[Trial], None]


@dataclass(frozen=True)
class Scenario:
    steps: Steps
    limit_mib: int | None
    scales_limit: bool
    descriptors: int | None


SCENARIOS: dict[str, Scenario] = {}


def scenario(
    limit_mib: int | None = None, *, scales_limit: bool = False, descriptors: int | None = None
) -> Callable[[Steps], Steps]:
    def register(steps: Steps) -> Steps:
        SCENARIOS[steps.__name__.replace("_", "-")] = Scenario(steps, limit_mib, scales_limit, descriptors)
        return steps

    return register


def scattered(low: int, high: int) -> list[int]:
    """Times in milliseconds, which are the same in every run."""
    return random.Random(1).choices(range(low, high), k=20_000)


def bound_queues(trial: Trial, declare_exchange: bytes, count: int) -> list[str]:
    trial.declare([declare_exchange])
    queues = trial.queues(count)
    trial.declare(amqp.bind(queue, "x", "") for queue in queues)
    return queues


@scenario()
def deep_queue(trial: Trial) -> None:
    """Ten million messages of 200 B in one queue, through a kill and a clean stop."""
    [queue], count = trial.queues(1), trial.scaled(10_000_000)
    trial.fill([template("", queue, 200)], count)
    # The kill comes first, while the log still has the most to replay.
    trial.restart(signal.SIGKILL)
    trial.restart(signal.SIGTERM)
    trial.drain([queue], count)


@scenario()
def many_queues(trial: Trial) -> None:
    """2,000 queues with 200 messages of 4 KiB each, drained all at once with a prefetch of 10."""
    queues = trial.queues(trial.scaled(2000))
    trial.fill([template("", queue, 4096) for queue in queues], 200 * len(queues))
    with trial.beside_neighbour():
        trial.drain(queues, 200 * len(queues), prefetch=10)


@scenario(1024)
def many_queues_limited(trial: Trial) -> None:
    """The same under a limit."""
    many_queues(trial)


@scenario(200)
def fanout(trial: Trial) -> None:
    """4,000 messages of 256 B to each of 1,000 queues."""
    queues = bound_queues(trial, FANOUT, trial.scaled(1000))
    trial.fill([template("x", "", 256)], 4000)
    with trial.beside_neighbour():
        trial.drain(queues, 4000, copies=len(queues), prefetch=100)


@scenario(150)
def priorities(trial: Trial) -> None:
    """300,000 messages of 1 KiB over 20 queues with 255 priorities."""
    queues, count = trial.queues(20, {"x-max-priority": 255}), trial.scaled(300_000)
    trial.fill([template("", queue, 1024, priority=level) for level in range(256) for queue in queues], count)
    trial.drain(queues, count, prefetch=100)


@scenario(100)
def retries(trial: Trial) -> None:
    """8,000 messages of 100 KB, each nacked into a retry of ten minutes, and a restart."""
    [queue], count = trial.queues(1, {"x-delayed-retry-min": 600_000}), trial.scaled(8000)
    trial.fill([template("", queue, 100_000)], count)
    with trial.step("nacking"):
        consumer = trial.connect()
        bulk.consume(consumer, [queue], count, prefetch=10, settle=lambda tag: amqp.nack_up_to(tag, requeue=True))
        bulk.finish(consumer)
    trial.restart()
    # Ten minutes is too long to wait for them, so they are counted.
    waiting = json.loads(trial.broker.request(f"/api/queues/%2F/{queue}"))["messages_delayed"]
    if waiting != count:
        raise Failure(f"{waiting:,} of {count:,} messages wait for their retry")
    bulk.publish(trial.connect(), [template("", queue, 100)], 1)
    trial.connect().call(amqp.purge(queue))


@scenario(100)
def unacked(trial: Trial) -> None:
    """8,000 messages of 100 KB, all held by a consumer that has no prefetch, and a restart."""
    [queue], count = trial.queues(1), trial.scaled(8000)
    trial.fill([template("", queue, 100_000)], count)
    with trial.step("holding"):
        bulk.consume(trial.connect(), [queue], count, prefetch=0, settle=None)
        # An alarm takes a moment to rise.
        time.sleep(0.5)
    trial.restart()
    trial.drain([queue], count, prefetch=100)


@scenario(100)
def delayed_fanout(trial: Trial) -> None:
    """20,000 delayed messages of one byte to each of 500 queues, whose vhost is then deleted."""
    trial.use_new_vhost()
    queues, count = bound_queues(trial, DELAYED_FANOUT, 500), trial.scaled(20_000)
    trial.fill([template("x", "", 1, delay=1000)], count)
    with trial.step("wait"):
        trial.expect_depth(queues, count)
    trial.drain(queues[:1], count)
    trial.delete_vhost()


@scenario(100)
def commit(trial: Trial) -> None:
    """One transaction of 256 messages to each of 10,000 queues."""
    queues, publisher = bound_queues(trial, FANOUT, trial.scaled(10_000)), trial.connect()
    publisher.call(amqp.select_transactions())
    with trial.beside_neighbour(), trial.step("commit"):
        publisher.call(bulk.stamped([template("x", "", 16)] * 256, range(256)) + amqp.commit())
    trial.drain(queues, 256, copies=len(queues), prefetch=100)


@scenario(100)
def held_dead_letters(trial: Trial) -> None:
    """300,000 at-least-once dead letters of 1 KiB from drop-head, whose exchange is declared only afterwards."""
    arguments = {"x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once", "x-dead-letter-exchange": "x"}
    [queue] = trial.queues(1, {**arguments, "x-overflow": "drop-head", "x-max-length": 10})
    [dead], count = trial.queues(1, prefix="dead"), trial.scaled(300_000)
    trial.fill([template("", queue, 1024)], count)
    trial.connect().call_all([FANOUT, amqp.bind(dead, "x", "")])
    trial.drain([queue, dead], count)


@scenario()
def scattered_expiry(trial: Trial) -> None:
    """500,000 messages of 256 B that expire after 1 to 20 s, and are consumed as dead letters."""
    [queue], [dead] = trial.queues(1, DEAD_LETTERING), trial.queues(1, prefix="dead")
    templates = [template("", queue, 256, expiration=millis) for millis in scattered(1000, 20_000)]
    trial.fill_and_await_deadlines(templates, trial.scaled(500_000), dead)


@scenario()
def idle_expiry(trial: Trial) -> None:
    """200,000 messages of 1 KiB whose expirations are spread over an hour, and no traffic."""
    [queue], [dead] = trial.queues(1, DEAD_LETTERING), trial.queues(1, prefix="dead")
    count = trial.scaled(200_000)
    trial.fill([template("", queue, 1024, expiration=millis) for millis in scattered(1000, 3_600_000)], count)
    trial.stay_idle()
    trial.drain([queue, dead], count)


@scenario()
def delayed_restart(trial: Trial) -> None:
    """Two million delayed messages of 100 B, and a restart before they are due."""
    [queue], count = bound_queues(trial, DELAYED_FANOUT, 1), trial.scaled(2_000_000)
    delay = 3000 + trial.scaled(12_000)
    trial.fill([template("x", "", 100, delay=delay)], count)
    early = trial.connect().depth(queue)
    trial.figures.append(Figure("Still delayed", f"{count - early:,} at the restart"))
    trial.restart()
    trial.drain([queue], count, first_due_seconds=delay / 1000)


@scenario(200)
def many_delayed(trial: Trial) -> None:
    """Ten million messages of 16 B, delayed by 30 to 80 s. At a tenth, the delays are a tenth too."""
    [queue] = bound_queues(trial, DELAYED_FANOUT, 1)
    templates = [template("x", "", 16, delay=trial.scaled(millis)) for millis in scattered(30_000, 80_000)]
    trial.fill_and_await_deadlines(templates, trial.scaled(10_000_000), queue)


@scenario()
def headers_bindings(trial: Trial) -> None:
    """20,000 messages through 10,000 headers bindings that all include app=shop."""
    [queue], count = trial.queues(1), 20_000
    conditions: list[amqp.Arguments] = [{"app": "shop", "tenant": f"t{n}"} for n in range(trial.scaled(10_000))]
    trial.declare([amqp.declare_exchange("x", "headers")])
    trial.declare(amqp.bind(queue, "x", "", headers) for headers in conditions)
    cpu = trial.broker.cpu_seconds()
    trial.fill([template("x", "", 16, headers=headers) for headers in conditions], count)
    trial.figures.append(Figure("CPU for a message", f"{(trial.broker.cpu_seconds() - cpu) / count * 1e6:.1f} µs"))
    trial.drain([queue], count)


@scenario()
def cc_keys(trial: Trial) -> None:
    """Ten messages with 4,096 CC keys each, through 20,000 topic bindings."""
    queues, patterns = trial.queues(10), ["k{}.*.end", "*.k{}.#", "#.k{}.end", "k{}.#"]
    trial.declare([amqp.declare_exchange("x", "topic")])
    trial.declare(amqp.bind(queues[n % 10], "x", patterns[n % 4].format(n)) for n in range(trial.scaled(20_000)))
    keys = [f"k{n}.k{n}.end" for n in range(trial.scaled(4096))]
    trial.fill([template("x", "", 16, headers={"CC": keys})], 10)
    trial.drain(queues, 10, copies=len(queues))


@scenario()
def large_dead_letter(trial: Trial) -> None:
    """A message of 128 MiB is rejected, and consumed as a dead letter."""
    [queue], [dead] = trial.queues(1, DEAD_LETTERING), trial.queues(1, prefix="dead")
    trial.fill([template("", queue, trial.scaled(128 * MIB))], 1)
    with trial.step("rejection"):
        consumer = trial.connect()
        bulk.consume(consumer, [queue], 1, settle=lambda tag: amqp.nack_up_to(tag, requeue=False))
        bulk.finish(consumer)
    trial.drain([dead], 1)


@scenario()
def vhost_deletion(trial: Trial) -> None:
    """A vhost with 50,000 queues is deleted."""
    trial.use_new_vhost()
    trial.queues(trial.scaled(50_000))
    trial.delete_vhost()
    # The queues may be freed after the answer.
    time.sleep(1)


@scenario(descriptors=1024)
def few_descriptors(trial: Trial) -> None:
    """600 lazy queues with 512 KiB each, while connections take all that they may of 1,024 descriptors."""
    queues = trial.queues(trial.scaled(600), {"x-queue-mode": "lazy"})
    publisher, consumer, count = trial.connect(), trial.connect(), 128 * len(queues)
    with ExitStack() as idle_connections:
        with suppress(amqp.Refused, ConnectionError):
            for _ in range(1024):
                idle_connections.enter_context(amqp.Connection(trial.broker.uri))
        with trial.step("fill"):
            bulk.publish(publisher, [template("", queue, 4096) for queue in queues], count)
        with trial.step("drain"):
            bulk.consume(consumer, queues, count, prefetch=10)
            bulk.finish(consumer)


@scenario(1024, scales_limit=True)
def large_import(trial: Trial) -> None:
    """A million bindings are imported, or refused whole. At a tenth, the limit is a tenth too."""
    trial.use_new_vhost()
    [queue], count = trial.queues(1), trial.scaled(1_000_000)
    binding = f'{{"source":"amq.topic","destination":"{queue}","destination_type":"queue","routing_key":"*.%d"}}'
    file = f'{{"bindings":[{",".join([binding % n for n in range(count)])}]}}'.encode()
    with trial.step("import"):
        try:
            trial.broker.request(f"/api/definitions/{trial.vhost}", file)
            answer, routed = "accepted", 2
        except HTTPError as error:
            answer, routed = f"refused with {error.code}: {error.read().decode()[:200]}", 0
    trial.figures.append(Figure("The file", answer))
    bulk.publish(trial.connect(), [template("amq.topic", f"a.{n}", 16) for n in (0, count - 1)], 2)
    trial.expect_depth([queue], routed)
    trial.delete_vhost()


@contextmanager
def cgroup(parent: Path, size: int) -> Iterator[list[object]]:
    """Makes a cgroup with this much memory and no swap. Yields a command that executes its arguments in it."""
    group = Path(tempfile.mkdtemp(prefix="leveret-", dir=parent))
    try:
        if (group / "memory.max").exists():
            limits = {"memory.max": size, "memory.swap.max": 0}
        elif (group / "memory.limit_in_bytes").exists():
            limits = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        else:
            raise Failure(f"{parent} is not a cgroup whose children have the memory controller")
        for name, value in limits.items():
            # A kernel that does not count swap has no file for it.
            if (group / name).exists():
                (group / name).write_text(str(value))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


def run(setup: Rig, chosen: Scenario, divisor: int, reactors: int, cgroups: Path | None) -> list[Figure]:
    limit = chosen.limit_mib and chosen.limit_mib * MIB // (divisor if chosen.scales_limit else 1)
    # Two reactors take the first and the last of the broker's cores, and share it if there is only one.
    cores = re.findall(r"\d+", setup.broker_cores)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="leveret-", dir=setup.scratch))
        wrapper: list[object] = ["prlimit", f"--nofile={chosen.descriptors}"] if chosen.descriptors else []
        if cgroups and limit:
            wrapper += stack.enter_context(cgroup(cgroups, int(limit * CGROUP_OVER_LIMIT)))
        config = Path(scratch, "leveret.toml")
        config.write_text((f"memory_limit = {limit}\n" if limit else "") + '[log]\nlevel = "error"\n')
        broker = Broker(
            setup.leveret,
            ",".join([cores[0], cores[-1]][:reactors]),
            Path(scratch, "data"),
            flags=["--config", config],
            wrapper=wrapper,
        )
        return Trial(broker, divisor, limit).run(chosen.steps)


def summary(title: Sequence[str], figures: Sequence[Figure]) -> list[str]:
    def cell(figure: Figure) -> str:
        text = figure.text.partition(" (")[0]
        return text if figure.is_met else f"**{text}**"

    judged = {figure.name: figure for figure in figures if figure.is_met is not None}
    verdict = "pass" if all(figure.is_met for figure in judged.values()) else "MISS"
    cells = [cell(judged.pop(name)) if name in judged else "" for name in COLUMNS]
    if not judged.pop("Messages").is_met:
        verdict = "FAILED"
    return [*title, *cells, ", ".join(f"{name} {cell(figure)}" for name, figure in judged.items()), verdict]


def main() -> None:
    parser = rig.parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "scenarios, at full size:\n" + "\n".join(
        f"  {name:21}{it.steps.__doc__}" + (f" Limit: {it.limit_mib} MiB." if it.limit_mib else "")
        for name, it in SCENARIOS.items()
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    parser.add_argument("--size", choices=DIVISORS, help="default: both")
    parser.add_argument("--reactors", type=int, choices=[1, 2], help="default: both")
    parser.add_argument("--cgroup", type=Path, metavar="DIR", help="run brokers that have a limit in cgroups under DIR")
    flags = parser.parse_args()
    if unknown := [name for name in flags.scenarios if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]}")
    # The load is made here, so leveret-bench need not be built.
    flags.bench = flags.bench or Path("leveret-bench")
    setup = rig.prepare(flags)
    rig.raise_descriptor_limit()

    rows = []
    sizes, layouts = [flags.size] if flags.size else list(DIVISORS), [flags.reactors] if flags.reactors else [1, 2]
    for size, reactors, name in product(sizes, layouts, flags.scenarios or SCENARIOS):
        print(f"{name}, {size}, {reactors} reactor{'s' * (reactors > 1)}", flush=True)
        figures = run(setup, SCENARIOS[name], DIVISORS[size], reactors, flags.cgroup)
        for figure in figures:
            print(f"  {figure.name:21}{figure.text}{'  MISS' * (figure.is_met is False)}", flush=True)
        rows.append(summary([name, size, str(reactors)], figures))
    print("\n" + rig.markdown([["Scenario", "Size", "Reactors", *COLUMNS, "Other targets", "Result"], *rows]))
    if missed := sum(row[-1] != "pass" for row in rows):
        raise Failure(f"{missed} of {len(rows)} runs missed a target")


if __name__ == "__main__":
    rig.run(main)
