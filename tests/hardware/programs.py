"""The programs that the hardware check starts: the exporter and GPU jobs."""

import http.client
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

# Just over the default --sample.min-interval, so that every scrape is a new sample.
SCRAPE_GAP_SECONDS = 0.25


class Scrape:
    def __init__(self, text: str) -> None:
        self.series = [
            (name, dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)
        ]

    def find(self, name: str, **wanted: str) -> list[tuple[dict[str, str], float]]:
        return [
            (labels, value)
            for found, labels, value in self.series
            if found in (name, f"topo_{name}") and wanted.items() <= labels.items()
        ]

    def value(self, name: str, **wanted: str) -> float | None:
        return next((value for _, value in self.find(name, **wanted)), None)

    def flagged(self, name: str, label: str, **wanted: str) -> list[str]:
        """The values of a label over the series that are 1."""
        return [labels[label] for labels, value in self.find(name, **wanted) if value]

    def verdict(self, uuid: str) -> list[str]:
        """A card's state, then its reasons."""
        return self.flagged("gpu_state", "state", uuid=uuid) + self.flagged(
            "gpu_unavailable_reason", "reason", uuid=uuid
        )


@contextmanager
def started(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    process = subprocess.Popen(command, text=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait(5)


class Server:
    def __init__(self, process: subprocess.Popen[str], address: str) -> None:
        self.process = process
        self.address = address

    def scrape(self, after_seconds: float = SCRAPE_GAP_SECONDS) -> Scrape:
        time.sleep(after_seconds)
        with closing(http.client.HTTPConnection(self.address, timeout=5)) as connection:
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"the scrape answered {response.status}")
            return Scrape(response.read().decode())

    def scrape_until(self, name: str, **labels: str) -> Scrape:
        """The first scrape in which a series is 1, or the last of a few seconds' worth."""
        deadline = time.monotonic() + 4
        while True:
            scrape = self.scrape()
            if scrape.value(name, **labels) == 1 or time.monotonic() > deadline:
                return scrape

    def workers(self) -> list[int]:
        found = []
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(FileNotFoundError, ProcessLookupError):
                if b"\nPPid:\t%d\n" % self.process.pid in status.read_bytes():
                    found.append(int(status.parent.name))
        return found

    def device_files(self) -> list[str]:
        """The driver's device files that the server or a worker has open."""
        paths = set()
        for pid in [self.process.pid, *self.workers()]:
            with suppress(FileNotFoundError, ProcessLookupError):
                paths |= {str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir()}
        return sorted(path for path in paths if path.startswith("/dev/nvidia"))


@contextmanager
def serve(binary: str, *flags: str, launcher: Sequence[str] = ()) -> Iterator[Server]:
    command = [*launcher, binary, "serve", "--web.listen-address=127.0.0.1:0", *flags]
    with tempfile.NamedTemporaryFile() as log, started(command, stderr=log) as process:
        deadline = time.monotonic() + 5
        while True:
            text = Path(log.name).read_text()
            if address := re.search(r"address=(127\.0\.0\.1:\d+)\s", text):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise OSError(f"the exporter did not start: {text}")
            time.sleep(0.02)
        server = Server(process, address[1])
        server.scrape_until("nvml_status", status="ok")
        yield server


class Job:
    """A running job.py."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.uuid = self.answer()

    def answer(self) -> str:
        assert self.process.stdout
        # PyTorch takes long to load from a cold disk.
        if not select.select([self.process.stdout], [], [], 40)[0]:
            raise TimeoutError("the job does not answer")
        if line := self.process.stdout.readline():
            return str(line).strip()
        raise OSError(f"the job ended with status {self.process.wait(5)}")

    def hold(self, size: int) -> None:
        print(size, file=self.process.stdin, flush=True)
        self.answer()

    def work(self, load: str) -> float:
        """Begins one of job.py's loads. Returns the rate of the one that ends for it."""
        print(load, file=self.process.stdin, flush=True)
        return float(self.answer())


@contextmanager
def job(launcher: Sequence[str], library: str) -> Iterator[Job]:
    script = str(Path(__file__).with_name("job.py"))
    command = [*launcher, sys.executable, script, library]
    with started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Job(process)
