#!/usr/bin/env python3
"""Runs the workloads in alternating rounds on Leveret, the bare relay and other brokers, and prints the ratios."""

import json
import os
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import amqp
import rig
from rig import Failure, Report, Rig
from workloads import LEVERET, OTHER, P50, P99, RATE, RELAY, WARMUP_SECONDS, WORKLOADS, Target, Workload

BASELINE = "baseline"
SWEEP_RATES = "1000,10000,30000,100000,300000,1000000,3000000"
# A run that delivers less than this share of its rate is measuring its backlog.
KEPT_UP = 0.98
# Other work on the host, in cores, beyond which the figures say more about that than about the brokers.
BUSY_CORES_MAX = 0.25


def falls_behind(report: Report) -> bool:
    return bool(figure(report, RATE) < KEPT_UP * (report["target_per_second"] or 0))


def figure(report: Report, metric: str) -> float:
    if metric == RATE:
        return float(report["received_per_second"])
    return float(report["latency_us"][{P50: "p50", P99: "p99"}[metric]]) if report["latency_us"] else float("inf")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def busy_cores() -> float:
    """How much the host computes while this script rests."""

    def idle_seconds() -> float:
        return float(Path("/proc/uptime").read_text().split()[1])

    idle, began = idle_seconds(), time.monotonic()
    time.sleep(0.5)
    return (os.cpu_count() or 1) - (idle_seconds() - idle) / (time.monotonic() - began)


@dataclass
class Comparison:
    rig: Rig
    out: Path
    seconds: int
    # The URI of each thing that is measured, by its name.
    subjects: dict[str, str]
    other: str
    reports: dict[tuple[str, str], list[Report]] = field(default_factory=lambda: defaultdict(list))
    failures: list[str] = field(default_factory=list)

    def takes(self, subject: str, workload: Workload) -> bool:
        return workload.on_relay if subject == RELAY else workload.on_others or subject != self.other

    def measure(self, workload: Workload, subject: str) -> None:
        reports, uri = self.reports[workload.name, subject], self.subjects[subject]
        log = self.out / "logs" / workload.name / str(len(reports)) / f"{subject}.hlog"
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            with workload.neighbour(self.rig, uri):
                timing = ["--time", self.seconds, "--warmup", WARMUP_SECONDS]
                report = self.rig.load(uri, workload.flags, *timing, "--hdr-log", log)
        except (Failure, amqp.Refused, OSError) as failure:
            self.failures.append(f"{workload.name} on {subject}: {failure}")
            print(self.failures[-1], file=sys.stderr)
            return
        reports.append(report | {"log": str(log)})
        figures = "".join(f"{number(figure(report, metric)):>12} {metric}" for metric in (RATE, P50, P99))
        print(f"{workload.name:<10}{subject:<10}{figures}", file=sys.stderr)

    def best(self, workload: str, subject: str, metric: str) -> Report | None:
        sign = -1 if metric == RATE else 1
        reports = self.reports.get((workload, subject), [])
        return min(reports, key=lambda report: sign * figure(report, metric), default=None)

    def row(self, workload: Workload, target: Target) -> list[str]:
        cells = [workload.title, target.metric]
        for subject in self.subjects:
            report = self.best(workload.name, subject, target.metric)
            behind = report and falls_behind(report)
            cells.append("" if not report else "falls behind" if behind else number(figure(report, target.metric)))

        against = self.other if target.against == OTHER else target.against
        ours = self.best(workload.name, LEVERET, target.metric)
        theirs = self.best(target.workload or workload.name, against, target.metric)
        bound = f"{'≥' if target.metric == RATE else '≤'} {target.ratio:g}" if target.ratio else ""
        if not ours or not theirs or not figure(theirs, target.metric):
            return [*cells, f"? × {target.workload or against}", bound, ""]
        ratio, verdict = figure(ours, target.metric) / figure(theirs, target.metric), ""
        if target.ratio:
            is_within = ratio >= target.ratio if target.metric == RATE else ratio <= target.ratio
            verdict = "met" if is_within and not falls_behind(ours) else "MISSED"
        return [*cells, f"{number(ratio)} × {target.workload or against}", bound, verdict]

    def table(self, workloads: list[Workload]) -> str:
        rows = [self.row(workload, target) for workload in workloads for target in workload.targets]
        return rig.markdown([["Workload", "Figure", *self.subjects, "Ratio", "Target", "Result"], *rows])

    def plot(self, name: str, title: str, files: list[str]) -> None:
        if files:
            rig.output([self.rig.bench, "plot", "--output", self.out / f"{name}.svg", "--title", title, *files])

    def plot_percentiles(self, workload: Workload) -> None:
        best = [self.best(workload.name, subject, workload.targets[-1].metric) for subject in self.subjects]
        self.plot(workload.name, workload.title, [report["log"] for report in best if report and report["latency_us"]])

    def sweep(self) -> None:
        files = {uri: self.out / "logs" / f"{subject}.json" for subject, uri in self.subjects.items()}
        for uri, path in files.items():
            print(f"sweep     {path.stem}", file=sys.stderr)
            path.write_text(json.dumps(self.rig.load(uri, f"--autoack --sweep {SWEEP_RATES} --time {self.seconds}")))
        self.plot("sweep", "Latency against throughput, 16 B", [str(path) for path in files.values()])


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=rig.positive, default=5, help="the best counts (default: %(default)s)")
    parser.add_argument("--seconds", type=rig.positive, default=3, help="of each run (default: %(default)s)")
    parser.add_argument("--baseline", type=Path, metavar="BINARY", help="a second Leveret, to judge a change by")
    parser.add_argument("--other", metavar="URI", help="a running broker, which you have pinned to the broker's cores")
    parser.add_argument("--other-name", default="rabbitmq", metavar="NAME", help="default: %(default)s")
    parser.add_argument("--sweep", action="store_true", help="also plot latency against throughput")
    parser.add_argument("--out", type=Path, default=rig.TARGET / "perf", metavar="DIR", help="default: target/perf")
    flags = parser.parse_args()
    if unknown := [name for name in flags.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if flags.other_name in (LEVERET, RELAY, BASELINE) or not flags.other_name.isalnum():
        parser.error("--other-name must be a name of its own, in letters and digits")
    names = set(flags.workloads or WORKLOADS)
    names |= {target.workload for name in names for target in WORKLOADS[name].targets if target.workload}
    workloads = [workload for workload in WORKLOADS.values() if workload.name in names]

    setup = rig.prepare(flags)
    with ExitStack() as servers:
        subjects = {LEVERET: servers.enter_context(setup.broker()).uri}
        if flags.baseline:
            subjects[BASELINE] = servers.enter_context(setup.broker(flags.baseline.resolve())).uri
        subjects[RELAY] = servers.enter_context(setup.relay()).uri
        if flags.other:
            subjects[flags.other_name] = flags.other
        comparison = Comparison(setup, flags.out, flags.seconds, subjects, flags.other_name)
        disturbed = 0
        for round_ in range(flags.rounds):
            print(f"Round {round_ + 1} of {flags.rounds}", file=sys.stderr)
            disturbed += busy_cores() > BUSY_CORES_MAX
            for workload in workloads:
                # The order turns about, so that none always runs in another's wake.
                for subject in reversed(subjects) if round_ % 2 else subjects:
                    if comparison.takes(subject, workload):
                        comparison.measure(workload, subject)

        table = comparison.table(workloads)
        if disturbed:
            table += f"\n\nThe host was busy with other work at the start of {disturbed} of {flags.rounds} rounds."
        print(table)
        (flags.out / "table.md").write_text(f"{table}\n")
        runs = {f"{workload} {subject}": reports for (workload, subject), reports in comparison.reports.items()}
        (flags.out / "runs.json").write_text(json.dumps(runs, indent=1))
        for workload in workloads:
            comparison.plot_percentiles(workload)
        if flags.sweep:
            comparison.sweep()

    print(f"The table, the plots and every run's figures are in {flags.out}", file=sys.stderr)
    if comparison.failures:
        raise Failure("\n  ".join(["some runs failed:", *comparison.failures]))


if __name__ == "__main__":
    rig.run(main)
