"""The page at /, as Chromium shows it."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from browser import Tab, chromium
from harness import Server
from machine import GIB, Machine

PHONE_WIDTH = 360
# WCAG's level AA for text of normal size.
LEAST_CONTRAST = 4.5


@pytest.fixture(scope="module")
def tab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tab]:
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def mix_verdicts(machine: Machine) -> list[tuple[str, ...]]:
    """Puts a machine of 8 or more GPUs in every state. Gives each card's state and reasons."""
    verdicts: list[tuple[str, ...]] = [("available",)] * len(machine.gpus)
    if len(machine.gpus) < 8:
        return verdicts
    for gpu in machine.gpus:
        gpu.set(nvlinks=",".join(["switch"] * 18))
    machine.gpus[1].use(60 * GIB, pid=4100, utilization=97)
    verdicts[1] = ("busy", "memory", "processes")
    machine.gpus[2].set(recovery=1)
    verdicts[2] = ("faulty", "reset_required")
    machine.gpus[5].set(compute_mode=2)
    verdicts[5] = ("disabled", "prohibited")
    machine.gpus[6].fault("compute", "error:999")
    verdicts[6] = ("unknown", "unreadable")
    return verdicts


@pytest.fixture(scope="module", params=[(0, 2), (1, 1), (8, 2), (16, 4)], ids=lambda size: f"{size[0]}-gpus")
def site(request, tmp_path_factory, standin) -> Iterator[tuple[Server, int, list[tuple[str, ...]]]]:
    gpus, nodes = request.param
    machine = Machine(tmp_path_factory.mktemp("machine"), standin, gpus=gpus, nodes=nodes, nics=True)
    verdicts = mix_verdicts(machine)
    with machine.serve() as server:
        yield server, nodes, verdicts


def texts(tab: Tab, selector: str) -> list[str]:
    return list(tab.evaluate(f"[...document.querySelectorAll('{selector}')].map(each => each.innerText)"))


def overflow(tab: Tab) -> int:
    return int(tab.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth"))


def test_shows_each_node_and_each_verdict_in_words(tab, site):
    server, nodes, verdicts = site
    tab.open(server.url)
    assert len(texts(tab, ".node")) == nodes
    states = tab.evaluate("[...document.querySelectorAll('.gpu')].map(gpu => gpu.dataset.state)")
    assert states == [verdict[0] for verdict in verdicts]
    for text, verdict in zip(texts(tab, ".gpu"), verdicts, strict=True):
        assert [word for word in verdict if word not in text.lower()] == []


def test_shows_links_nics_and_a_line_to_copy(tab, tmp_path, standin):
    machine = Machine(tmp_path, standin, gpus=4, nics=True)
    for gpu, peer in [machine.gpus[:2], machine.gpus[1::-1]]:
        gpu.set(nvlinks=f"{peer.bus},{peer.bus}")
    for gpu in machine.gpus[:3]:
        gpu.use(GIB, pid=4100)
    with machine.serve() as server:
        tab.open(server.url)
    assert ["mlx5_1" in text for text in texts(tab, ".gpu")] == [False, False, True, True]
    assert texts(tab, "tr")[1].split() == ["GPU0", "X", "NV2", "SYS", "SYS"]
    assert texts(tab, "code.copy") == [f"export CUDA_VISIBLE_DEVICES={machine.gpus[3].uuid}"]


def test_loads_nothing_else(tab, site):
    server = site[0]
    tab.open(server.url)
    urls = [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [f"{server.url}/"]
    # Whatever the page's own Content-Security-Policy blocks shows here instead.
    assert [event["entry"]["text"] for event in tab.seen("Log.entryAdded")] == []


def test_fits_a_phone(tab, site):
    tab.open(site[0].url, width=PHONE_WIDTH)
    assert overflow(tab) == 0
    assert "width=device-width" in tab.evaluate("document.querySelector('meta[name=viewport]').content")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_is_readable(tab, site, scheme):
    tab.open(site[0].url, scheme=scheme)
    found = tab.evaluate(Path(__file__).with_name("contrast.js").read_text())
    assert [each for each in found if each["ratio"] < LEAST_CONTRAST] == []
    mostly_light_on_dark = sum(each["lightOnDark"] for each in found) > len(found) / 2
    assert found
    assert mostly_light_on_dark == (scheme == "dark")


def test_a_hostile_name_stays_text(tab, tmp_path, standin):
    name = "\"'><img src=x><script>alert(1)</script>&amp;" + "W" * 40
    machine = Machine(tmp_path, standin, gpus=1, nodes=1)
    machine.gpus[0].set(name=name)
    with machine.serve() as server:
        tab.open(server.url, width=PHONE_WIDTH)
    assert name in texts(tab, ".gpu")[0]
    assert texts(tab, "img, script") == []
    assert overflow(tab) == 0
