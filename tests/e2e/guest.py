"""A real Linux kernel with three NUMA nodes in QEMU, driven through a shell on its second serial port.

Nodes 0 and 1 are sockets of one core with two threads; node 2 has memory alone. Each of the first two has a display
device, which the stand-in NVML passes off as a GPU.
"""

import re
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import BINARY, REPO, build_standin, run, tool
from machine import script, write

# By NUMA node.
GPU_BUS = ["0000:41:00.0", "0000:81:00.0"]

HARDWARE = """
    -machine q35 -accel tcg -cpu Nehalem -nodefaults -nic none -display none -no-reboot
    -smp 4,sockets=2,cores=1,threads=2 -m 1024M
    -object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,cpus=0-1,memdev=m0
    -object memory-backend-ram,id=m1,size=384M -numa node,nodeid=1,cpus=2-3,memdev=m1
    -object memory-backend-ram,id=m2,size=128M -numa node,nodeid=2,memdev=m2
    -numa dist,src=0,dst=1,val=21 -numa dist,src=0,dst=2,val=80 -numa dist,src=1,dst=2,val=70
    -device pxb-pcie,id=pxb0,bus_nr=64,numa_node=0,bus=pcie.0 -device pcie-root-port,id=rp0,bus=pxb0,chassis=1
    -device pxb-pcie,id=pxb1,bus_nr=128,numa_node=1,bus=pcie.0 -device pcie-root-port,id=rp1,bus=pxb1,chassis=2
    -device bochs-display,bus=rp0,romfile= -device bochs-display,bus=rp1,romfile=
"""

# The kernel passes SHELL_PORT on from its command line.
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /dev /proc /sys /tmp
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
ip link set lo up
export STANDIN_NVML=/nvml TOPO_NVML_LIBRARY=/libnvidia-ml.so.1 TOPO_CLAIMS_DIR=/tmp/claims
exec <>/dev/$SHELL_PORT >&0 2>&0
stty raw -echo
echo "exit status 0"
# Orphans that end send their signal to init, and a signal makes `read` drop the start of its line.
# So a child of init does the reading.
(
    while read -r command; do
        sh -c "$command" </dev/null
        printf '\\nexit status %d\\n' $?
    done
)
poweroff -f
"""


class Guest:
    def __init__(self, port: socket.socket, console: Path) -> None:
        self.port, self.console = port.makefile("rw"), console
        self._reply("booting")

    def sh(self, command: str) -> str:
        """The standard output and error of a one-line command that must succeed."""
        print(command, file=self.port, flush=True)
        return self._reply(command)

    def _reply(self, to: str) -> str:
        output = ""
        try:
            for line in self.port:
                if line == "exit status 0\n":
                    return output.strip()
                output += line
                if line.startswith("exit status "):
                    break
        except TimeoutError:
            output += "no answer"
        raise RuntimeError(f"{to}:\n{output}\nThe guest's console:\n{self.console.read_text()}")


def build_module(folder: Path) -> Path:
    write(folder, {"Kbuild": "obj-m := say.o\nccflags-y := -Werror"})
    shutil.copy(REPO / "tests/e2e/say.c", folder)
    run("make", "-C", tool("kernel", "build"), f"M={folder}", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules")
    return folder / "say.ko"


def make_root(root: Path, busybox: Path) -> None:
    """Writes what every guest has: an init that serves the shell, and the stand-in's script for two GPUs."""
    write(root, {"init": INIT, "nvml/driver": "gpus=0,1\nversion=580.95.05"})
    (root / "init").chmod(0o755)
    (root / "bin").mkdir()
    shutil.copy(busybox, root / "bin")
    for slot, bus in enumerate(GPU_BUS):
        file = Path(shutil.copy(REPO / "tests/standin/healthy-gpu", root / f"nvml/gpu{slot}"))
        script(file, {"uuid": f"GPU-00000000-0000-0000-0000-{slot:012}", "bus": bus, "minor": slot})


def add_programs(root: Path, folder: Path) -> None:
    run("strip", "-o", root / "bin/topo-exporter", BINARY)
    build_standin(root)
    shutil.copy(build_module(folder / "module"), root)
    for library in re.findall(r"\s(/\S+) \(0x", run("ldd", BINARY)):
        copy = root / library.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, copy)


def pack_initramfs(root: Path) -> Path:
    archive = root.with_name("initramfs")
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    run(tool("kernel", "bin/busybox"), "cpio", "-o", "-H", "newc", "-F", archive, stdin=names, cwd=root)
    return archive


@contextmanager
def start(qemu: Sequence[str | Path], root: Path, kernel_flags: str, timeout_s: float = 120) -> Iterator[Guest]:
    """Boots `root` as an initramfs. The QEMU command must give the character device `shell` to a serial port."""
    console = root.with_name("console")
    console.touch()
    ours, theirs = socket.socketpair()
    ours.settimeout(timeout_s)
    command = [qemu[0], "-serial", f"file:{console}", "-chardev", f"socket,id=shell,fd={theirs.fileno()}", *qemu[1:]]
    # At fixed addresses, QEMU translates the binary once rather than at each start.
    command += ["-initrd", pack_initramfs(root), "-append", f"{kernel_flags} quiet panic=-1 norandmaps"]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            yield Guest(ours, console)
        finally:
            process.kill()


@contextmanager
def boot(folder: Path) -> Iterator[Guest]:
    root = folder / "root"
    make_root(root, tool("kernel", "bin/busybox"))
    add_programs(root, folder)
    options = [*HARDWARE.split(), "-serial", "chardev:shell", "-kernel", str(tool("kernel", "vmlinuz"))]
    with start([tool("qemu", "qemu"), *options], root, "console=ttyS0 SHELL_PORT=ttyS1") as guest:
        yield guest
