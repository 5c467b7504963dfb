"""The hardware checks of `status --processes` and of `bind`."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from rig import MIB, Findings, Rig

RANK = """
import json, os, torch
torch.ones(1, device="cuda").sum().item()
stack = next(line for line in open("/proc/self/numa_maps") if "stack" in line)
print(json.dumps([sorted(os.sched_getaffinity(0)), stack.split()[1]]) + "\\n", end="")
"""


def process_list(rig: Rig) -> Findings:
    began = time.time()
    with rig.job() as job:
        job.hold(512 * MIB)
        snapshot = json.loads(rig.output("status", "--processes", "--format=json"))
        (gpu,) = (gpu for gpu in snapshot["gpus"] if gpu["uuid"] == rig.uuid)
        load = [gpu[field] for field in ("utilization_ratio", "temperature_celsius", "power_watts")]
        yield None not in load, f"utilization, temperature and power {load}"
        listed = [process for process in gpu["process_list"] if process["pid"] == job.process.pid]
        if not listed:
            yield None, f"the driver does not give this PID namespace's PIDs: {gpu['process_list']}"
            return
        name = Path(f"/proc/{job.process.pid}/comm").read_text().strip()
        has_its_start = began - 3 <= listed[0]["start_timestamp_seconds"] <= time.time()
        yield listed[0]["name"] == name and has_its_start and listed[0]["memory_bytes"] > 512 * MIB, str(listed[0])


def bind_torchrun(rig: Rig) -> Findings:
    if importlib.util.find_spec("torch") is None:
        yield None, "PyTorch is not installed"
        return
    rig.idle()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*torchrun, "--no-python", rig.binary, "bind", "--", sys.executable, "-c", RANK]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": rig.uuid}
    lines = subprocess.check_output(command, env=environment, text=True, timeout=120).splitlines()
    (first, policy), (second, _) = map(json.loads, lines)
    yield not set(first) & set(second) and abs(len(first) - len(second)) <= 2, f"CPUs {first} and {second}"
    yield policy.startswith("prefer"), f"memory policy {policy}"
