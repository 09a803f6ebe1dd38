import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from paracap.common.errors import UserError
from paracap.data.downloading import DownloadFailed
from paracap.data.fetch import fetch
from paracap.data.records import UnreadableImage
from tests.data.sources.loopback import serving
from tests.data.sources.making import make_image_bytes, make_zip

ROOT = "/cs.stanford.edu/people/rak248"
IMAGES = {
    f"{directory}/{number}.jpg": make_image_bytes(number)
    for number, directory in enumerate(["VG_100K", "VG_100K_2"] * 3)
}
URLS = [f"https:/{ROOT}/{name}" for name in IMAGES]
ARCHIVE_ROUTES = [f"{ROOT}/VG_100K_2/images.zip", f"{ROOT}/VG_100K_2/images2.zip"]


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """A mirror that refuses every single image and serves the two archives."""
    with serving() as server:
        monkeypatch.setenv("PARACAP_CACHE", str(tmp_path))
        monkeypatch.setenv("PARACAP_MIRROR", server.url)
        server.routes = {f"{ROOT}/{name}": 403 for name in IMAGES}
        for route, prefix in zip(ARCHIVE_ROUTES, ("VG_100K/", "VG_100K_2/"), strict=True):
            members = {name: data for name, data in IMAGES.items() if name.startswith(prefix)}
            server.routes[route] = make_zip(members | {"padding": bytes(600_000)})
        yield server


def test_refused_images_come_from_the_archives_after_one_size_message(server, caplog):
    with ThreadPoolExecutor(4) as pool:
        assert [path.read_bytes() for path in pool.map(fetch, URLS[:4])] == list(IMAGES.values())[:4]
    assert caplog.text.count("images.zip and images2.zip (1.2 MB)") == 1
    assert [server.asked.count(route) for route in ARCHIVE_ROUTES] == [2, 2]  # The size, then the body.
    server.asked.clear()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [path.read_bytes() for path in pool.map(fetch, URLS[4:])] == list(IMAGES.values())[4:]
    with pytest.raises(UnreadableImage, match=r"is not in images\.zip or images2\.zip"):
        fetch(f"https:/{ROOT}/VG_100K/99.jpg")
    assert server.asked == []


def test_size_is_stated_and_checked_before_any_download(server, caplog, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match="PARACAP_CACHE"):
        fetch(URLS[0])
    assert "(1.2 MB)" in caplog.text and not list(tmp_path.rglob("*.zip"))


def test_one_refused_image_does_not_start_the_archive_download(server):
    server.routes[f"{ROOT}/VG_100K/0.jpg"] = make_image_bytes(0)
    fetch(URLS[0])
    with pytest.raises(UnreadableImage, match="HTTP 403"):
        fetch(URLS[1])
    assert not set(server.asked) & set(ARCHIVE_ROUTES)


def test_host_that_starts_refusing_during_a_run_switches_to_the_archives(server):
    server.routes[f"{ROOT}/VG_100K/0.jpg"] = [make_image_bytes(0), 403]
    assert [fetch(url).read_bytes() for url in URLS] == list(IMAGES.values())


def test_refused_archives_stop_the_run(server):
    server.routes[ARCHIVE_ROUTES[1]] = 403
    with pytest.raises(DownloadFailed, match=r"images2\.zip.*--image_dir"):
        fetch(URLS[0])
