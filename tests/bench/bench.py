#!/usr/bin/env python3
"""Measure a GPU exporter, given its command and URL.

Each measure starts the exporter afresh. Take start, memory and staleness with nothing
else on the GPU: other users of NVML share its pages, which lowers PSS.
"""

import argparse
import http.client
import importlib
import importlib.util
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

from usage import CpuClock, family, memory_mib

Figures = dict[str, float]

PATIENCE_SECONDS = 20
SETTLE_SECONDS = 5
ALLOCATION_BYTES = 512 << 20


class Exporter:
    def __init__(self, command: list[str], url: str, metric: str) -> None:
        self.command = command
        self.url = urlsplit(url)
        self.metric = re.compile(metric)
        self.pid = 0
        self.start_ms = 0.0

    def scrape(self) -> tuple[float, list[str]]:
        """The milliseconds that one scrape on a new connection takes, and its series."""
        connection = http.client.HTTPConnection(self.url.netloc, timeout=PATIENCE_SECONDS)
        with closing(connection):
            began = time.perf_counter()
            connection.request("GET", self.url._replace(scheme="", netloc="").geturl())
            response = connection.getresponse()
            body = response.read()
            elapsed = ms_since(began)
        if response.status != 200:
            raise ConnectionError(f"the scrape answered {response.status}")
        lines = body.decode().splitlines()
        return elapsed, [line for line in lines if line and not line.startswith("#")]

    def used(self, series: list[str]) -> float:
        """Used GPU memory over all cards, in the metric's unit."""
        lines = [line for line in series if self.metric.match(line)]
        if not lines:
            raise LookupError(f"no series matches {self.metric.pattern}")
        return sum(float(line.rpartition("}")[2].split()[0]) for line in lines)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the exporter, from its first scrape with GPU data."""
        with suppress(ConnectionRefusedError):
            self.scrape()
            raise OSError(f"something already answers at {self.url.netloc}")
        began = time.perf_counter()
        process = subprocess.Popen(self.command, stdout=sys.stderr, start_new_session=True)
        self.pid = process.pid
        try:
            self.await_gpu_data(process)
            self.start_ms = ms_since(began)
            yield
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def await_gpu_data(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while process.poll() is None:
            try:
                self.used(self.scrape()[1])
                return
            except (ConnectionError, LookupError):
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.001)
        raise OSError(f"the exporter ended with status {process.returncode}")


def ms_since(began: float) -> float:
    return (time.perf_counter() - began) * 1000


def spread(name: str, values: list[float]) -> Figures:
    return {
        f"{name}_median_ms": statistics.median(values),
        f"{name}_min_ms": min(values),
        f"{name}_max_ms": max(values),
    }


def start(exporter: Exporter, options: argparse.Namespace) -> Figures:
    times = []
    for _ in range(options.trials):
        with exporter.running():
            times.append(exporter.start_ms)
        # Lets the driver finish with the last process.
        time.sleep(0.3)
    return spread("start", times)


def memory(exporter: Exporter, _: argparse.Namespace) -> Figures:
    with exporter.running():
        for _second in range(SETTLE_SECONDS):
            exporter.scrape()
            time.sleep(1)
        pids = family(exporter.pid)
        return {
            "pss_mib": memory_mib(pids, "Pss"),
            "rss_mib": memory_mib(pids, "Rss"),
            "processes": len(pids),
        }


def steady(exporter: Exporter, options: argparse.Namespace) -> Figures:
    times = []
    with closing(CpuClock()) as cpu, exporter.running():
        time.sleep(SETTLE_SECONDS)
        began, cpu_before = time.perf_counter(), cpu.nanoseconds()
        for count in range(1, options.scrapes + 1):
            elapsed, series = exporter.scrape()
            # A scrape without GPU data would be quick for the wrong reason.
            exporter.used(series)
            times.append(elapsed)
            time.sleep(max(0, count * options.interval - ms_since(began) / 1000))
        cpu_ms = (cpu.nanoseconds() - cpu_before) / 1e6
        minutes = ms_since(began) / 60_000
    return spread("scrape", times) | {
        "cpu_ms_per_minute": cpu_ms / minutes,
        "series": len(series),
    }


def staleness(exporter: Exporter, options: argparse.Namespace) -> Figures:
    if importlib.util.find_spec("torch") is None:
        print("staleness: skipped, PyTorch is not installed", file=sys.stderr)
        return {}
    torch = importlib.import_module("torch")

    def poll() -> float:
        time.sleep(0.002)
        return float(exporter.used(exporter.scrape()[1]) * options.metric_unit)

    # The context comes first, so that its memory is not taken for an allocation.
    held = [torch.empty(1, device="cuda")]
    times = []
    with exporter.running():
        for _ in range(options.trials):
            # Scraping all the while, for a random time, meets a cache at any age.
            until = time.monotonic() + random.uniform(0, 3)
            before = poll()
            while time.monotonic() < until:
                before = poll()
            held.append(torch.empty(ALLOCATION_BYTES, dtype=torch.uint8, device="cuda"))
            began = time.perf_counter()
            while poll() < before + 0.9 * ALLOCATION_BYTES:
                if ms_since(began) > PATIENCE_SECONDS * 1000:
                    raise TimeoutError("no scrape showed the allocation")
            times.append(ms_since(began))
    return spread("staleness", times)


# Staleness is last: PyTorch cannot be unloaded, and shares the driver's pages.
MEASURES: dict[str, Callable[[Exporter, argparse.Namespace], Figures]] = {
    measure.__name__: measure for measure in (start, memory, steady, staleness)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    flag = parser.add_argument
    flag("command", nargs="+", help="the exporter and its arguments, after --")
    flag("--url", default="http://127.0.0.1:10074/metrics", help="where it serves")
    flag(
        "--metric",
        default="topo_gpu_memory_used_bytes",
        help="a regular expression for the start of its series of used GPU memory",
    )
    flag("--metric-unit", type=int, default=1, help="bytes per unit of that metric")
    flag("--only", action="append", choices=MEASURES, help="a measure; repeatable")
    flag("--interval", type=float, default=15, help="seconds between steady scrapes")
    flag("--scrapes", type=int, default=6, help="the number of steady scrapes")
    flag("--trials", type=int, default=5, help="trials of start and of staleness")
    flag("--json", action="store_true", help="print one JSON object per measure")
    options = parser.parse_args()

    exporter = Exporter(options.command, options.url, options.metric)
    for name, measure in MEASURES.items():
        if options.only and name not in options.only:
            continue
        try:
            figures = measure(exporter, options)
        except (OSError, LookupError) as error:
            sys.exit(f"{name}: {error}")
        if options.json:
            print(json.dumps(figures), flush=True)
        else:
            for figure, value in figures.items():
                print(f"{figure:<22}{round(value, 2):>10}", flush=True)


if __name__ == "__main__":
    main()
