"""Downloading one file, and classifying a failure as a dead link, an outage or no network."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from paracap.common.errors import UserError
from paracap.common.retry import call_with_retries, parse_retry_after, pause
from paracap.data.records import UnreadableImage
lazy from paracap.common.progress import create_progress_bar

logger = logging.getLogger(__name__)

TIMEOUT = (5.0, 10.0)  # Connect and read timeouts, in seconds.
RETRY_DELAYS = (0.5, 1.0, 2.0)  # Seconds before each of the first retries.
MAX_TIMEOUTS = 2  # So that a dead network is reported within 30 seconds.
OUTAGE_TIMEOUT = 180.0  # Seconds to wait in total for an unavailable host.
OUTAGE_RETRY_DELAY = 5.0  # Seconds.
ACCESS_DENIED_STATUS_CODES = {401, 403}
PROGRESS_BAR_MIN_BYTES = 100 * 10**6
RETRYABLE_STATUS_CODES = {408, 425, 429, 502, 503, 504}


class DownloadFailed(UserError):
    """The network or the server failed, which says nothing about the file."""


class HostRefused(DownloadFailed):
    """The host refuses requests for every file of this kind, and not only for this one."""


@dataclass
class Host:
    good_url: str = ""
    """The last URL that succeeded. Requesting it again shows whether a file or the host has failed."""
    retry_not_before: float = 0.0
    """The `time.monotonic()` value before which Retry-After forbids requests."""
    warned: bool = False


_hosts: dict[str, Host] = {}


def download(url: str, target: Path, *, probe_url: str = "") -> None:
    """Write `url` to `target`. With a `probe_url`, raise `HostRefused` if the host serves neither URL."""
    try:
        host = _hosts.setdefault(urlsplit(url).netloc, Host())
        call_with_retries(
            lambda: _download_once(url, target, host),
            (httpx2.HTTPError,),
            RetryPolicy(url, host, probe_url).get_retry_delay,
        )
    except (ValueError, httpx2.InvalidURL) as error:
        raise UnreadableImage(f"{url} is not a valid address.") from error
    host.good_url, host.warned = url, False


def get_content_length(url: str) -> int | None:
    """Return the size in bytes that the server gives for `url`, without reading the body."""
    with suppress(httpx2.HTTPError), _get(url) as response:
        return _parse_content_length(response) if _is_file_response(response) else None
    return None


def _parse_content_length(response: httpx2.Response) -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


@dataclass
class RetryPolicy:
    url: str
    host: Host
    probe_url: str = ""
    delays: list[float] = field(default_factory=lambda: list(RETRY_DELAYS))
    timeouts: int = 0
    deadline: float = 0.0

    def get_retry_delay(self, error: Exception) -> float:
        host, self.timeouts = self.host, self.timeouts + isinstance(error, httpx2.TimeoutException)
        response = error.response if isinstance(error, httpx2.HTTPStatusError) else None
        if response and (retry_after := parse_retry_after(response.headers)):
            host.retry_not_before = time.monotonic() + retry_after
        if self.delays and self.timeouts < MAX_TIMEOUTS:
            return self.delays.pop(0)
        self._raise_unless_outage(error, response.status_code if response else None)
        if not host.warned:
            host.warned = True
            name = urlsplit(self.url).netloc
            logger.warning(f"{name}: {_describe_error(error)}. Waiting up to {OUTAGE_TIMEOUT:.0f} s for it.")
        return OUTAGE_RETRY_DELAY

    def _raise_unless_outage(self, error: Exception, status: int | None) -> None:
        url, good_url = self.url, self.host.good_url
        message = f"Could not download {url}: {_describe_error(error)}."
        self.deadline = self.deadline or time.monotonic() + OUTAGE_TIMEOUT
        if self.probe_url and status in ACCESS_DENIED_STATUS_CODES:
            # A host that refuses images may still serve archives, so only a URL of the same type is evidence.
            probe_urls = [probe for probe in (good_url, self.probe_url) if probe.endswith(Path(url).suffix)]
            if not any(map(_is_available, probe_urls)):
                raise HostRefused(message) from error
            raise UnreadableImage(message) from error
        if status not in RETRYABLE_STATUS_CODES:
            reference_url = good_url or next(
                (host.good_url for host in list(_hosts.values()) if host.good_url), ""
            )
            refused = status is not None and status < 500 and not good_url
            # Request the file again, in case the outage ended just before the reference URL was probed.
            if refused or (reference_url and _is_available(reference_url) and not _is_available(url)):
                raise UnreadableImage(message) from error
        if time.monotonic() > self.deadline or not (good_url or status in RETRYABLE_STATUS_CODES):
            hint = "Check the network and run again; finished downloads are kept."
            raise DownloadFailed(f"{message} {hint}") from error


def _is_available(url: str) -> bool:
    with suppress(httpx2.HTTPError), _get(url) as response:
        return _is_file_response(response) and bool(next(response.iter_bytes(1 << 10), b""))
    return False


def _is_file_response(response: httpx2.Response) -> bool:
    return response.is_success and not response.headers.get("Content-Type", "").startswith("text/html")


def _download_once(url: str, target: Path, host: Host) -> None:
    pause(host.retry_not_before - time.monotonic())
    with _get(url) as response:
        if response.status_code in (404, 410):
            raise UnreadableImage(f"{url} does not exist (HTTP {response.status_code}).")
        response.raise_for_status()
        if not _is_file_response(response):
            raise UnreadableImage(f"{url} gives a web page, not a file.")
        with target.open("wb") as file:
            file.writelines(_read_body(response))  # Raises if the body is cut short.
            if not file.tell():
                raise httpx2.HTTPStatusError("empty", request=response.request, response=response)


def _read_body(response: httpx2.Response) -> Iterator[bytes]:
    chunks, size = response.iter_bytes(1 << 16), _parse_content_length(response) or 0
    if size < PROGRESS_BAR_MIN_BYTES:
        yield from chunks
        return
    description = f"Downloading {response.url.path.rpartition('/')[2]}"
    with create_progress_bar(description, total=size // 10**6, unit="MB") as bar:
        for chunk in chunks:
            yield chunk
            bar.update(response.num_bytes_downloaded // 10**6 - bar.n)


def _get(url: str) -> AbstractContextManager[httpx2.Response]:
    connect, read_timeout = TIMEOUT
    return _get_client(os.getpid()).stream("GET", url, timeout=httpx2.Timeout(read_timeout, connect=connect))


@cache
def _get_client(process: int) -> httpx2.Client:
    """Connections stay open between images, but are never shared with a forked worker."""
    return httpx2.Client(follow_redirects=True, headers={"User-Agent": "paracap"})


def _describe_error(error: Exception) -> str:
    if isinstance(error, httpx2.HTTPStatusError):
        if error.response.is_success:
            return "the server sent an empty file"
        return f"the server answered HTTP {error.response.status_code}"
    if "SSL" in str(error):
        return "the secure connection failed"
    if isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError):
        return "the connection broke off"
    return "the server cannot be reached"
