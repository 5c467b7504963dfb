#!/usr/bin/env python3
"""Measure what a scrape every second costs a job, on an idle card with PyTorch.

The job runs throughout. The exporter is started and stopped, so that the periods without it have
no process that holds the profiling counters. They alternate as ABBA, which cancels a card's
warming up.
"""

import argparse
import statistics
import time

from programs import Job, job, serve

PERIOD_SECONDS = 3


def rate_alone(load: Job) -> float:
    load.work("products")
    time.sleep(PERIOD_SECONDS)
    return load.work("products")


def rate_while_scraped(load: Job, binary: str) -> float:
    with serve(binary, "--metrics.dcgm=both", "--state.dir=/nonexistent") as server:
        load.work("products")
        scrapes = [server.scrape(after_seconds=1) for _ in range(PERIOD_SECONDS)]
        rate = load.work("products")
    if not scrapes[-1].find("gpu_active_ratio"):
        raise RuntimeError("the exporter has read no profiling counter")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the topo-exporter to measure")
    parser.add_argument("--rounds", type=int, default=4, help="how often to run ABBA")
    arguments = parser.parse_args()
    alone, scraped = [], []
    with job([], "loads") as load:
        rate_alone(load)
        for _ in range(arguments.rounds):
            alone.append(rate_alone(load))
            scraped += [rate_while_scraped(load, arguments.binary) for _ in range(2)]
            alone.append(rate_alone(load))
    for name, rates in (("alone", alone), ("scraped", scraped)):
        mean, error = statistics.mean(rates), statistics.stdev(rates) / len(rates) ** 0.5
        print(f"{name}: {mean / 1e12:.1f} TFLOP/s, with a standard error of {error / 1e12:.1f}")
    print(f"difference: {statistics.mean(scraped) / statistics.mean(alone) - 1:+.2%}")


if __name__ == "__main__":
    main()
