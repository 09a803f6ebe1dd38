"""`paracap serve`, as a process on loopback, through the official client."""

import base64
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from random import Random
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import openai
import psutil
import pytest
from PIL import Image

from paracap import Captioner
from paracap.common.messages import ChatPrompt, Message
from tests import tiny, tiny_vlm
from tests.image_files import encode_image

REQUESTS = int(os.environ.get("PARACAP_TEST_REQUESTS", "200"))
ROUTE = "/v1/chat/completions"


PHOTOS = [encode_image(tiny.create_image(color, n)) for n, color in enumerate([*tiny.TEXTS] * 2)]
HUGE = encode_image(Image.new("1", (9000, 9000)))


def build_image_part(photo):
    url = photo if isinstance(photo, str) else f"data:image/png;base64,{base64.b64encode(photo).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def build_chat(photo=PHOTOS[0], prompt=None, **keys):
    content = [build_image_part(photo), *([{"type": "text", "text": prompt}] if prompt else [])]
    return {"model": "any", "messages": [{"role": "user", "content": content}]} | keys


@contextmanager
def run_server(model, *options):
    command = [sys.executable, "-m", "paracap", "serve", str(model), "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        url = process.stdout.readline().strip()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)
                yield SimpleNamespace(process=process, http=http, client=client, port=int(url.split(":")[-1]))
        finally:
            process.kill()


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    model_directory = tiny_vlm.write_model(tmp_path_factory.mktemp("vlm"))
    with run_server(model_directory, "--max_new_tokens", 20, "--batch_size", 6) as server:
        server.captioner = Captioner.from_pretrained(model_directory)
        yield server


def request_text(client, request):
    reply = client.chat.completions.create(**request)
    if not request.get("stream"):
        return reply.choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in reply)


def open_post(server, body, length=None):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def wait_until_running(server, count):
    deadline = time.monotonic() + 30
    while server.http.get("/health").json()["writing"] != count:
        assert time.monotonic() < deadline


@pytest.mark.parametrize("stream", [False, True])
def test_clients_at_once_each_get_their_own_text_with_their_own_settings(vlm, stream):
    cases = [
        (None, {}),
        ("a", {"num_beams": 2}),
        (None, {"style": "alt-text"}),
        ("the {grass}", {"guidance_scale": 2}),
        (None, {"style": "paragraph"}),
        ("red " * 20, {}),
        (None, {}),
        ("a", {}),
    ]
    requests = [
        build_chat(PHOTOS[n], prompt, stream=stream, max_tokens=30 + n, extra_body=keys)
        for n, (prompt, keys) in enumerate(cases)
    ]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda request: request_text(vlm.client, request), requests))
    assert found == [
        vlm.captioner.caption([PHOTOS[n]], prompts=[prompt or ""], max_new_tokens=30 + n, **keys)[0]
        for n, (prompt, keys) in enumerate(cases)
    ]


def test_uploads_models_usage_and_seeds(vlm):
    [plain] = vlm.captioner.caption(PHOTOS[1], max_new_tokens=20)
    assert vlm.http.post("/caption", content=PHOTOS[1]).json()["caption"] == plain
    styled = vlm.http.post("/caption", files={"file": PHOTOS[1]}, data={"style": "alt-text"}).json()
    assert [styled["caption"]] == vlm.captioner.caption(PHOTOS[1], style="alt-text", max_new_tokens=20)
    assert [model.id for model in vlm.client.models.list()] == [styled["model"]]
    reply = vlm.client.chat.completions.create(
        **build_chat(PHOTOS[1], max_tokens=5, extra_body={"min_new_tokens": 5})
    )
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 5)
    drawn = [request_text(vlm.client, build_chat(temperature=1, seed=seed)) for seed in (1, 2, 1)]
    assert drawn[0] == drawn[2] != drawn[1]


def test_system_messages_and_earlier_turns_reach_the_model(vlm):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "blue"}]},
        *build_chat(PHOTOS[1], "the water")["messages"],
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": "is blue"},
        *build_chat(PHOTOS[0], "the grass")["messages"],
        {"role": "assistant", "content": "is green"},
        {"role": "user", "content": "a"},
    ]
    history = (
        Message("system", "blue"),
        Message("user", "the water"),
        Message("assistant", "is blue"),
        Message("user", "the grass", has_image=True),
        Message("assistant", "is green"),
    )
    expected, without_history = vlm.captioner.caption(
        [PHOTOS[0]] * 2, prompts=[ChatPrompt("a", history), "a"], max_new_tokens=20
    )
    assert request_text(vlm.client, {"model": "any", "messages": messages}) == expected != without_history


def test_client_defaults_and_base64_variants_give_the_same_text(vlm):
    [expected] = vlm.captioner.caption(PHOTOS[0], max_new_tokens=20)
    encoded = base64.b64encode(PHOTOS[0]).decode()
    assert {"+", "/"} & set(encoded)
    requests = [
        build_chat(
            tools=[{"type": "function", "function": {"name": "f"}}],
            tool_choice="auto",
            user="me",
            store=False,
        ),
        build_chat(
            stop=[], presence_penalty=0, frequency_penalty=0, logit_bias={}, max_tokens=-1, top_a=0, n=1
        ),
        build_chat(temperature=1, top_p=0),
        build_chat(temperature=1, min_p=1, top_k=-1),
        build_chat(encoded),
        build_chat(f"data:image/png;base64,{base64.urlsafe_b64encode(PHOTOS[0]).decode().rstrip('=')}"),
        build_chat(f"DATA:image/png;charset=utf-8;base64,{base64.encodebytes(PHOTOS[0]).decode()}"),
        build_chat(f"data:;base64,{quote(encoded, safe='')}"),
    ]
    for request in requests:
        assert vlm.http.post(ROUTE, json=request).json()["choices"][0]["message"]["content"] == expected
    unpenalized = request_text(vlm.client, build_chat(max_tokens=60))
    for key in ("frequency_penalty", "presence_penalty"):
        assert request_text(vlm.client, build_chat(max_tokens=60, **{key: 2})) != unpenalized
    assert vlm.client.models.retrieve("any/name") == vlm.client.models.list().data[0]
    reply = vlm.client.chat.completions.create(**build_chat(max_tokens=10**6, extra_body={"min_tokens": 512}))
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 512)


@pytest.mark.parametrize("stream", [False, True])
def test_text_ends_before_the_earliest_stop_sequence(vlm, stream):
    [text] = vlm.captioner.caption(PHOTOS[0], max_new_tokens=60)
    for stop in re.findall(r"[ -~]{2,}", text)[:6]:
        request = build_chat(max_tokens=60, stop=["never written", stop], stream=stream)
        assert request_text(vlm.client, request) == text.partition(stop)[0].rstrip()
    assert (
        request_text(vlm.client, build_chat(max_tokens=60, stop="never written", stream=stream))
        == text
        != stop
    )


def test_idle_and_stalled_connections_block_nobody_and_time_out(vlm):
    with ExitStack() as stack:
        uploads = [stack.enter_context(open_post(vlm, b"{", 1000)) for _ in range(70)]
        idle, half_sent = (
            stack.enter_context(socket.create_connection(("127.0.0.1", vlm.port), 30)) for _ in range(2)
        )
        half_sent.sendall(b"POST /caption HTTP/1.1\r\nHo")
        assert vlm.http.post(ROUTE, json=build_chat()).status_code == 200
        assert {connection.recv(12) for connection in uploads} == {b"HTTP/1.1 408"}
        assert idle.recv(1) == half_sent.recv(1) == b""


def list_invalid_requests(tmp_path):
    (tmp_path / "a.png").write_bytes(PHOTOS[0])
    turn = build_chat()["messages"][0]
    return [
        ({"messages": [turn, {"role": "assistant", "content": "x"}]}, "role 'user'"),
        ({"messages": [{"role": "user", "content": [build_image_part(PHOTOS[0])] * 2}]}, "has 2"),
        ({"messages": [{"role": "user", "content": "Hello"}]}, "has 0"),
        (build_chat(tools=[{"type": "function"}], tool_choice="required"), "'tool_choice'"),
        (build_chat(temprature=0), "Did you mean 'temperature'"),
        (build_chat(maxTokens=5), "Did you mean 'max_tokens'"),
        (build_chat(logit_bias={"1": 5}), "'logit_bias'"),
        (build_chat(n=2), "'n'"),
        (build_chat(str(tmp_path / "a.png")), "reads no path"),
        (build_chat((tmp_path / "a.png").as_uri()), "reads no path"),
        (build_chat("data:image/png;base64,A"), "base64"),
        (build_chat(b"junk"), "Cannot read the image"),
        (build_chat(PHOTOS[0][:80]), "Cannot read the image"),
        (build_chat(HUGE), "64,000,000 pixels"),
        (build_chat(num_beams=9), "up to 8"),
        (build_chat(style="poem"), "style"),
        (build_chat(prompt="x" * 33_000), "32,000 characters"),
        (build_chat(prompt="x " * 900, stream=True), "limit is 512"),
        ([], "object"),
    ]


def test_invalid_requests_get_openais_error_format_and_no_url_is_fetched(vlm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for request, message in [*list_invalid_requests(tmp_path), (build_chat(url), "fetches no URL")]:
            reply = vlm.http.post(ROUTE, json=request)
            assert reply.status_code == 400 and message in reply.json()["error"]["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert vlm.http.get("/v1/models", headers={"Host": "elsewhere.invalid"}).status_code == 403
    for origin, status in {
        "https://elsewhere.invalid": 403,
        "null": 403,
        "http://localhost:3000": 200,
    }.items():
        assert vlm.http.post(ROUTE, json=build_chat(), headers={"Origin": origin}).status_code == status
    assert vlm.http.get("/docs").json()["error"]["type"] == "invalid_request_error"
    for content in (iter([b"x" * 2**20] * 33), b"x" * 33 * 2**20):
        reply = vlm.http.post("/caption", content=content)
        assert reply.status_code == 413 and "32 MiB" in reply.json()["error"]["message"]


def test_mixed_requests_get_no_wrong_answer_in_flat_memory(vlm, tmp_path):
    texts, bad = vlm.captioner.caption(PHOTOS, max_new_tokens=20), list_invalid_requests(tmp_path)

    def send_random_request(seed):
        random = Random(seed)
        n, kind = random.randrange(8), random.choice(["good"] * 4 + ["bad", "bad", "large", "half", "leaves"])
        body = json.dumps(build_chat(PHOTOS[n], max_tokens=500, min_new_tokens=500, stream=n > 3)).encode()
        if kind == "good":
            assert request_text(vlm.client, build_chat(PHOTOS[n], stream=random.random() < 0.5)) == texts[n]
        elif kind == "bad":
            assert vlm.http.post(ROUTE, json=random.choice(bad)[0]).status_code == 400
        elif kind == "large":
            with open_post(vlm, b"x" * 1000, 10**10) as connection:
                assert connection.recv(12) == b"HTTP/1.1 413"
        else:
            with open_post(vlm, body[: 99 if kind == "half" else None], len(body)):
                time.sleep(random.random() / 20)

    memory = []
    with ThreadPoolExecutor(8) as pool:
        for quarter in range(4):
            list(pool.map(send_random_request, range(quarter, REQUESTS, 4)))
            memory.append(psutil.Process(vlm.process.pid).memory_info().rss >> 20)
    print("MiB:", memory)
    wait_until_running(vlm, 0)
    assert memory[-1] - memory[0] < 30


def test_a_full_queue_rejects_a_disconnect_frees_its_slot_and_sigterm_finishes_the_rest(vlm):
    long = build_chat(max_tokens=500, min_new_tokens=500, num_beams=8, trigram_penalty=1)
    with (
        run_server(vlm.captioner.backend.source.name, "--max_queue", 1) as server,
        ThreadPoolExecutor() as pool,
    ):
        with open_post(server, json.dumps(long).encode()):
            wait_until_running(server, 1)
            assert server.http.post(ROUTE, json=build_chat()).status_code == 429
        wait_until_running(server, 0)
        reply = pool.submit(server.http.post, ROUTE, json=long)
        wait_until_running(server, 1)
        server.process.terminate()
        assert reply.result().json()["usage"]["completion_tokens"] == 500
        assert server.process.wait(30) == 0


def test_an_api_key_is_required_on_every_path_except_health(trained):
    with run_server(trained.run, "--api_key", "secret") as server:
        for stream in (False, True):
            assert [request_text(server.client, build_chat(p, stream=stream)) for p in PHOTOS[:4]] == [
                *tiny.TEXTS.values()
            ]
        with pytest.raises(openai.BadRequestError, match="takes no prompt"):
            request_text(server.client, build_chat(prompt="Describe it."))
        with pytest.raises(openai.AuthenticationError):
            request_text(server.client.with_options(api_key="wrong"), build_chat())
        assert server.http.get("/health").status_code == 200
        for headers in ({}, {"Authorization": "Basic secret"}, {"Authorization": "Bearer"}):
            assert server.http.get("/v1/models", headers=headers).status_code == 401
            assert server.http.post("/caption", content=PHOTOS[0], headers=headers).status_code == 401
        for path, authorized_status in {"/unknown": 404, "/caption": 405, "/caption/": 307}.items():
            assert server.http.get(path).status_code == 401
            reply = server.http.get(path, headers={"Authorization": "Bearer secret"})
            assert reply.status_code == authorized_status


@pytest.mark.parametrize("command", ["serve", "demo"])
def test_another_host_needs_a_key(cli, trained, command, monkeypatch):
    monkeypatch.delenv("PARACAP_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", None)
    assert "needs a key" in cli(command, trained.run, "--host", "0.0.0.0", "--port", 7000).err
