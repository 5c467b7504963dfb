"""The rules and the fleet dashboard stay fast with 1,000 hosts of 8 GPUs. docs/rules.md holds the figures.

$FLEET_HOSTS gives another size, to find how many hosts a machine carries.
"""

import os
import re
import shutil
import statistics
import time
from collections import defaultdict

import pytest
import yaml

from replay import backfill, replay
from support.grafana import DASHBOARDS, ask
from support.processes import wait_for
from support.prometheus import RULES, prometheus
from support.scenes import SCENES

PERCENT = {"working": 70, "empty": 10, "scattered": 10, "broken": 5, "mismatched": 5}
MIX = {name: int(os.environ.get("FLEET_HOSTS", 1000)) * percent // 100 for name, percent in PERCENT.items()}
HOSTS = sum(MIX.values())
INTERVAL = 15
# Ranges up to this long are filled by live scrapes; longer ones are backfilled.
LIVE_SECONDS = 300
# No host of this fleet has a fabric that is down, a counter of link errors that grows, or a slice that is profiled.
ABSENT = {
    "instance_gpu:topo_gpu_fabric_down:info",
    "instance_link_error:topo_link_errors:increase1m",
    "topo_mig_active_ratio",
}

FLEET = DASHBOARDS["fleet"]
GROUPS = yaml.safe_load(RULES.read_text())["groups"]
LONGEST_IDLE = FLEET["templating"]["list"][-1]["options"][-1]["value"]


def seconds(duration):
    return int(duration[:-1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[duration[-1]]


GRAPH_SECONDS = seconds(FLEET["time"]["from"].removeprefix("now-"))


def reach():
    """How far back the rules and panels read each metric, in seconds."""
    targets = [target for panel in FLEET["panels"] for target in panel["targets"]]
    queries = [each["expr"] for each in targets + [rule for group in GROUPS for rule in group["rules"]]]
    text = "\n".join(queries).replace("$idle", LONGEST_IDLE)
    found = [(name, seconds(span)) for name, span in re.findall(r"([\w:]+)(?:\{.*?\})?(?:\[| offset )(\d+\w)", text)]
    for graph in (target["expr"] for target in targets if target["range"]):
        found += [(name, GRAPH_SECONDS) for name in re.findall(r"[\w:]*topo_[\w:]+", graph)]
    return {name: span for name, span in sorted(found) if span > LIVE_SECONDS and name not in ABSENT}


def step_of(metric):
    recorders = [group for group in GROUPS if any(rule.get("record") == metric for rule in group["rules"])]
    return seconds(recorders[0].get("interval", f"{INTERVAL}s")) if recorders else INTERVAL


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, standin):
    folder = tmp_path_factory.mktemp("fleet")
    scrapes = []
    print()
    for name, count in MIX.items():
        with SCENES[name](folder / name, standin) as exporter:
            scrape = exporter.scrape()
        print(f"{count} hosts like {name}: {len(scrape.series)} series and {len(scrape.text)} bytes each")
        scrapes += [scrape.text] * count
    with replay(scrapes) as targets:

        def start():
            jobs = [{"job_name": "topo-exporter", "static_configs": targets}]
            return prometheus(folder, interval=f"{INTERVAL}s", scrape_configs=jobs, rule_files=[str(RULES)])

        # A first run shows which series there are, the recorded ones included.
        with start() as server:
            server.wait_for(f"count(job_instance:topo_gpu_host:bool) == {HOSTS}", 300)
            server.wait_for(f"sum(state:topo_gpu_state:sum) == {HOSTS * 8}", 300)
            # Each rule group makes its first evaluation at its own time.
            for name in reach():
                server.wait_for(name, 300)
            present = {name: server.query(name) for name in reach()}
        shutil.rmtree(folder / "data")
        for name, span in reach().items():
            print(f"Backfilling {span} s of {len(present[name])} series of {name}")
            assert present[name]
            backfill(folder / "data", present[name], span, step_of(name))
        with start() as server:
            server.wait_for(f"count(up offset {LIVE_SECONDS}s == 1) == {HOSTS}", 2 * LIVE_SECONDS)
            yield server


def report(times, limit):
    print(f"\nLoad average {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")
    for name, each in times.items():
        print(f"{name:40} median {statistics.median(each):.3f} s, slowest {max(each):.3f} s of {len(each)}")
    assert not [name for name, each in times.items() if max(each) >= limit]


def test_every_rule_group_evaluates_in_under_two_seconds(fleet):
    # The durations are exact to a nanosecond, so no two evaluations have the same.
    durations: dict[str, set[float]] = {group["name"]: set() for group in GROUPS}

    def each_group_ran_four_times():
        time.sleep(INTERVAL / 3)
        for each in fleet.server.scrape().select("prometheus_rule_group_last_duration_seconds"):
            durations[each.labels["rule_group"].rpartition(";")[2]].add(each.value)
        return min(map(len, durations.values())) >= 4

    wait_for(each_group_ran_four_times, "four evaluations of each rule group", 600)
    assert {rule["health"] for group in fleet.api("rules")["groups"] for rule in group["rules"]} == {"ok"}
    assert fleet.query('count(ALERTS{alertname="TopoGpuFaulty"})')[0].value == 2 * MIX["broken"]
    print(f"\n{fleet.query('count(ALERTS)')[0].value:.0f} alerts are pending or firing")
    report(durations, limit=2)


def test_every_fleet_panel_answers_in_under_one_second(fleet):
    times = defaultdict(list)
    for _ in range(5):
        for panel in FLEET["panels"]:
            began = time.perf_counter()
            results = [ask(fleet, each, {"idle": LONGEST_IDLE}, GRAPH_SECONDS, INTERVAL) for each in panel["targets"]]
            times[panel["title"]].append(time.perf_counter() - began)
            assert all(results) or panel["title"] == "Hosts not reporting", panel["title"]
    report(times, limit=1)


def test_no_scrape_failed(fleet):
    def total(name):
        return sum(each.value for each in fleet.server.scrape().select(name))

    cpu_seconds = total("process_cpu_seconds_total")
    time.sleep(60)
    print(f"\nPrometheus uses {(total('process_cpu_seconds_total') - cpu_seconds) / 60:.2f} CPUs without queries")
    print(f"It holds {total('prometheus_tsdb_head_series'):.0f} series", end=" ")
    print(f"in {total('process_resident_memory_bytes') / 2**30:.2f} GiB")
    assert fleet.query("sum(min_over_time(up[10m]))")[0].value == HOSTS
