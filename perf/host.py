#!/usr/bin/env python3
"""Checks a Linux host for what hurts latency on the reactors' cores, and says what to change. It only reads."""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")
SAMPLE_SECONDS = 1
WAKE_UP_MICROS_MAX = 10
INTERRUPTS_PER_SECOND_MAX = 10
STEAL_SHARE_MAX = 0.001

# What was found, and what to do about it if anything.
Finding = tuple[str, str | None]


def read(path: Path | str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def core_list(text: str) -> set[int]:
    cores: set[int] = set()
    for item in filter(None, text.split(",")):
        first, _, last = item.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores


def interrupts(core: int) -> dict[str, int]:
    """How often each device has interrupted a core."""
    heading, *lines = (line.split() for line in read("/proc/interrupts").splitlines() or [""])
    if f"CPU{core}" not in heading:
        return {}
    column = heading.index(f"CPU{core}") + 1
    return {f"{line[0][:-1]} ({line[-1]})": int(line[column]) for line in lines if line[0][:-1].isdigit()}


def governor(core: int) -> Finding:
    name = read(CPUS / f"cpu{core}/cpufreq/scaling_governor")
    if not name:
        return "the frequency is not under this system's control", None
    fix = f"cpupower --cpu {core} frequency-set --governor performance"
    return f"the governor is {name}", None if name == "performance" else fix


def idle_states(core: int) -> Finding:
    states = [state for state in CPUS.glob(f"cpu{core}/cpuidle/state*") if read(state / "disable") == "0"]
    if not states:
        return "idle states are not under this system's control", None
    slowest = max(int(read(state / "latency") or 0) for state in states)
    fix = f"cpupower --cpu {core} idle-set --disable-by-latency {WAKE_UP_MICROS_MAX + 1}, or use --busy-poll"
    return f"waking from idle takes up to {slowest} µs", fix if slowest > WAKE_UP_MICROS_MAX else None


def siblings(core: int) -> Finding:
    others = sorted(core_list(read(CPUS / f"cpu{core}/topology/thread_siblings_list")) - {core})
    if not others:
        return "it has no SMT sibling", None
    return f"it shares its hardware with core {others[0]}", f"keep core {others[0]} idle, or boot with nosmt"


def isolation(core: int) -> Finding:
    if core in core_list(read(CPUS / "isolated")):
        return "the scheduler keeps other tasks off it", None
    return "other tasks may run on it", f"leave it out of systemd's CPUAffinity=, or boot with isolcpus={core}"


def device_interrupts(before: dict[str, int], after: dict[str, int]) -> Finding:
    rates = {name: (count - before.get(name, count)) / SAMPLE_SECONDS for name, count in after.items()}
    busy = [f"{name} {rate:.0f}/s" for name, rate in rates.items() if rate > INTERRUPTS_PER_SECOND_MAX]
    if not busy:
        return "devices hardly interrupt it at present", None
    return f"devices interrupt it: {', '.join(busy)}", "write other cores to /proc/irq/NUMBER/smp_affinity_list"


def steal(core: int) -> Finding:
    for name, *ticks in (line.split() for line in read("/proc/stat").splitlines()):
        if name == f"cpu{core}":
            share = int(ticks[7]) / max(1, sum(map(int, ticks[:8])))
            fix = "use dedicated cores or bare metal" if share > STEAL_SHARE_MAX else None
            return f"a hypervisor has taken {share:.2%} of its time since boot", fix
    return "its steal time is not known", None


def memory() -> Iterator[Finding]:
    setting = "/sys/kernel/mm/transparent_hugepage/enabled"
    if "[always]" in read(setting):
        yield "transparent huge pages are always on, so a page fault can stall", f"echo madvise > {setting}"
    else:
        yield "transparent huge pages are not forced on", None
    if len(read("/proc/swaps").splitlines()) > 1:
        yield "swap is on", "swapoff --all, or set MemorySwapMax=0 for the service"
    else:
        yield "swap is off", None


def show(heading: str, findings: list[Finding]) -> None:
    print(heading)
    for found, fix in findings:
        print(f"  change  {found}\n          → {fix}" if fix else f"  ok      {found}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=core_list, metavar="LIST", help="the reactors' cores (default: all)")
    cores = sorted(parser.parse_args().cores or os.sched_getaffinity(0))
    if absent := set(cores) - core_list(read(CPUS / "online")):
        parser.error(f"core {min(absent)} does not exist or is offline")

    before = {core: interrupts(core) for core in cores}
    time.sleep(SAMPLE_SECONDS)
    for core in cores:
        settings = [check(core) for check in (governor, idle_states, siblings, isolation, steal)]
        show(f"Core {core}", [*settings, device_interrupts(before[core], interrupts(core))])
    show("Memory", list(memory()))


if __name__ == "__main__":
    main()
