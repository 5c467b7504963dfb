"""The second opinion: what nvidia-smi says. Queries only."""

import re
import subprocess


def output(*arguments: str) -> str:
    return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=20)


def query(subject: str, *fields: str) -> list[dict[str, str]]:
    """Rows of --query-SUBJECT. A figure that the card does not have is empty."""
    text = output(f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits")
    text = re.sub(r"\[[^]]*\]|N/A", "", text)
    return [dict(zip(fields, map(str.strip, line.split(",")), strict=True)) for line in text.splitlines()]


def card(uuid: str, *fields: str) -> dict[str, str]:
    (row,) = (row for row in query("gpu", "uuid", *fields) if row["uuid"] == uuid)
    return row


def id_set(text: str) -> set[int]:
    """The members of a list such as 0-3,8; none for N/A."""
    return {
        member
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", text)
        for member in range(int(first), int(last or first) + 1)
    }


def affinities() -> dict[str, tuple[str, str]]:
    """The CPU and NUMA affinity columns of `topo -m`, by GPU index."""
    lines = re.sub(r"\x1b\[\d*m", "", output("topo", "-m")).splitlines()
    header = next(line for line in lines if "CPU Affinity" in line)
    matrix_width = len(header.partition("CPU Affinity")[0].split())
    found = {}
    for line in lines:
        if row := re.match(r"GPU(\d+)\s(.*)", line):
            cpus, nodes, *_ = f"{row[2]} N/A N/A".split()[matrix_width:]
            found[row[1]] = cpus, nodes
    return found
