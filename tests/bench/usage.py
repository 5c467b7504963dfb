"""What a tree of processes costs: its CPU time and its memory."""

import ctypes
import os
import platform
import struct
from contextlib import suppress
from pathlib import Path

PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241, "ppc64le": 319}
SOFTWARE, TASK_CLOCK, CLOSE_ON_EXEC = 1, 1, 8
DISABLED, INHERIT, EXCLUDE_KERNEL, ENABLE_ON_EXEC = 1 << 0, 1 << 1, 1 << 5, 1 << 12


class CpuClock:
    """Time on a CPU of every program that this process starts from now on.

    /proc counts children that have exited in ticks of 10 ms, more than a light exporter
    uses in a minute. An inherited perf counter has them all, in nanoseconds.
    """

    def __init__(self) -> None:
        # EXCLUDE_KERNEL lets a plain user open the counter. It filters samples only:
        # the count includes time in the kernel all the same.
        flags = DISABLED | INHERIT | EXCLUDE_KERNEL | ENABLE_ON_EXEC
        attributes = struct.pack("=IIQ24xQ16x", SOFTWARE, 64, TASK_CLOCK, flags)
        self.fd: int = ctypes.CDLL(None, use_errno=True).syscall(
            ctypes.c_long(PERF_EVENT_OPEN[platform.machine()]),
            ctypes.create_string_buffer(attributes),
            *map(ctypes.c_long, (0, -1, -1, CLOSE_ON_EXEC)),
        )
        if self.fd < 0:
            cause = os.strerror(ctypes.get_errno())
            raise OSError(f"perf_event_open: {cause}; it needs root or kernel.perf_event_paranoid <= 2")

    def nanoseconds(self) -> int:
        return int(struct.unpack("=Q", os.read(self.fd, 8))[0])

    def close(self) -> None:
        os.close(self.fd)


def family(root: int) -> list[int]:
    """A process and its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            after_name = stat.read_bytes().rpartition(b")")[2]
            parents[int(stat.parent.name)] = int(after_name.split()[1])
    found = [root]
    for pid in found:
        found.extend(child for child, parent in parents.items() if parent == pid)
    return found


def memory_mib(pids: list[int], field: str) -> float:
    """The sum of a field of smaps_rollup, such as Pss."""
    kib = 0
    for pid in pids:
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(f"{field}:"):
                kib += int(line.split()[1])
    return kib / 1024
