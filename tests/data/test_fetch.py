import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from paracap.data import downloading as fetching
from paracap.data.downloading import RETRY_DELAYS, DownloadFailed
from paracap.data.fetch import fetch
from paracap.data.images import read_image
from paracap.data.records import UnreadableImage
from tests.data.sources.loopback import serving
from tests.data.sources.making import make_image_bytes

CUT_SHORT = (200, {"Content-Length": 100}, b"half")


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("PARACAP_CACHE", str(tmp_path))
    monkeypatch.delenv("PARACAP_MIRROR", raising=False)
    with serving() as server:
        yield server


def test_a_local_path_is_returned_unchanged():
    assert fetch("photos/a.jpg") == Path("photos/a.jpg")


@pytest.mark.parametrize(
    "pool",
    [lambda: ThreadPoolExecutor(8), lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))],
    ids=["threads", "processes"],
)
def test_concurrent_callers_share_one_download(server, pool):
    server.routes = {f"/{number}/a.jpg": bytes([number]) * 100_000 for number in range(4)}
    paths = sorted(list(server.routes) * 4)
    with pool() as workers:
        files = list(workers.map(fetch, [server.url + path for path in paths]))
    assert [file.read_bytes() for file in files] == [server.routes[path] for path in paths]
    assert sorted(server.asked) == list(server.routes)


def test_transient_failures_are_retried(server):
    server.routes["/a.jpg"] = [503, CUT_SHORT, 429, b"whole"]
    assert fetch(f"{server.url}/a.jpg").read_bytes() == b"whole"


@pytest.mark.parametrize("answer", [500, 503, CUT_SHORT])
def test_a_permanent_failure_stops_the_run_and_keeps_nothing(server, answer):
    server.routes["/a.jpg"] = answer
    with pytest.raises(DownloadFailed, match=r"a\.jpg"):
        fetch(f"{server.url}/a.jpg")
    server.routes["/a.jpg"] = b"whole"
    assert fetch(f"{server.url}/a.jpg").read_bytes() == b"whole"


@pytest.mark.parametrize("answer", [404, 410, (200, {"Content-Type": "text/html"}, b"<p>Gone")])
def test_a_dead_link_is_a_missing_image(server, answer):
    server.routes["/a.jpg"] = answer
    with pytest.raises(UnreadableImage):
        fetch(f"{server.url}/a.jpg")
    assert len(server.asked) == 1


def test_retry_delays_total_less_than_30_seconds():
    assert fetching.MAX_TIMEOUTS * max(fetching.TIMEOUT) + sum(RETRY_DELAYS) < 25


@pytest.mark.parametrize("answer", [403, 500, b""])
def test_one_file_that_fails_while_its_host_answers_is_a_missing_image(server, answer):
    server.routes |= {"/good.jpg": b"whole", "/a.jpg": answer}
    fetch(f"{server.url}/good.jpg")
    with pytest.raises(UnreadableImage, match=r"a\.jpg: the server"):
        fetch(f"{server.url}/a.jpg")
    server.routes["/a.jpg"] = b"mended"
    assert fetch(f"{server.url}/a.jpg").read_bytes() == b"mended"


@pytest.mark.parametrize("answer", [403, 503, CUT_SHORT, b""])
def test_download_is_retried_during_a_host_outage(server, monkeypatch, answer):
    monkeypatch.setattr(fetching, "OUTAGE_TIMEOUT", 30)
    server.routes["/good.jpg"] = b"whole"
    fetch(f"{server.url}/good.jpg")
    server.routes |= {
        "/good.jpg": answer if answer is not CUT_SHORT else 502,
        "/a.jpg": [*[answer] * 12, b"whole"],
    }
    assert fetch(f"{server.url}/a.jpg").read_bytes() == b"whole"


def test_retry_after_applies_to_all_files_of_a_host(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(fetching, "pause", pauses.append)
    server.routes |= {"/a.jpg": [(429, {"Retry-After": 20}, b""), b"one"], "/b.jpg": b"two"}
    fetch(f"{server.url}/a.jpg")
    fetch(f"{server.url}/b.jpg")
    assert [round(pause) for pause in pauses if pause > 0] == [20, 20]


def test_a_download_that_is_not_an_image_is_not_cached(server):
    server.routes["/a.png"] = [b"Please try again", make_image_bytes()]
    with pytest.raises(UnreadableImage):
        read_image(f"{server.url}/a.png")
    assert read_image(f"{server.url}/a.png").size == (4, 4)


def test_a_waiting_thread_does_not_delay_the_exit():
    program = "import paracap.common.retry as w, concurrent.futures as c;"
    program += "c.ThreadPoolExecutor().submit(w.pause, 600)"
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
