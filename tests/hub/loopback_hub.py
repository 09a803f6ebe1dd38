"""A model Hub on this computer: enough of its HTTP interface for the real client to push and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

USER, TOKEN, READ_TOKEN = "tester", "loopback-write-token", "loopback-read-token"
DROP = "drop"
LARGE = (".safetensors", ".bin")
REPO = r"([\w.-]+/[\w.-]+)"
DATASET = r"(?:[\w-]+/)?[\w.-]+"
ROUTES = {
    "whoami": "GET /api/whoami-v2",
    "create": "POST /api/repos/create",
    "validate": "POST /api/validate-yaml",
    "check": f"GET /api/models/{REPO}/auth-check/write",
    "info": f"GET /api/models/{REPO}(?:/revision/(.+))?",
    "tree": f"GET /api/models/{REPO}/tree/([^/]+)(/.+)?",
    "preupload": f"POST /api/models/{REPO}/preupload/main",
    "batch": rf"POST /{REPO}\.git/info/lfs/objects/batch",
    "store": r"PUT /storage/(\w+)",
    "commit": f"POST /api/models/{REPO}/commit/main",
    "resolve": f"(?:GET|HEAD) /{REPO}/resolve/([^/]+)/(.+)",
}


class HubError(Exception):
    def __init__(self, status, code=""):
        self.status, self.headers = status, {"X-Error-Code": code} if code else {}


@dataclass
class Commit:
    sha: str
    message: str
    files: dict


@dataclass
class Repo:
    private: bool = True
    card: dict | None = None
    commits: list = field(default_factory=list)

    def commit(self, message, files):
        sha = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits.append(Commit(sha, message, files))
        return sha

    @property
    def files(self):
        return self.commits[-1].files

    @property
    def messages(self):
        return [commit.message for commit in self.commits[1:]]


def compute_oid(name, content):
    if name.endswith(LARGE):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Hub(ThreadingHTTPServer):
    """`faults[route]` has its next requests' outcomes: a status, DROP, or a function to call first."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.storage, self.faults, self.requested_routes = {}, {}, {}, []
        self.limit_headers = {"Retry-After": 7}

    def add(self, name, files=None, **options):
        self.repos[name] = Repo(**options)
        self.repos[name].commit("initial commit", {".gitattributes": b"", **(files or {})})
        return self.repos[name]

    def handle_error(self, request, address):
        """A client that gave up waiting has closed its end."""


class Handler(BaseHTTPRequestHandler):
    def dispatch_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        line = f"{self.command} {unquote(urlsplit(self.path).path)}"
        matches = ((name, re.fullmatch(pattern, line)) for name, pattern in ROUTES.items())
        route, match = next((pair for pair in matches if pair[1]), (line, None))
        self.server.requested_routes.append(route)
        fault = faults.pop(0) if (faults := self.server.faults.get(route)) else None
        if callable(fault):
            fault = fault()
        if fault == DROP:
            return
        try:
            if fault or not match:
                raise HubError(fault or 404)
            getattr(self, f"handle_{route}")(*match.groups())
        except HubError as error:
            wait = self.server.limit_headers if error.status == 429 else {}
            self.send(b"Refused", error.status, error.headers | wait)

    do_GET = do_HEAD = do_POST = do_PUT = dispatch_request

    def send(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass

    def require_token(self):
        if self.token not in (TOKEN, READ_TOKEN):
            raise HubError(401)

    def require_writer(self, name):
        self.require_token()
        if self.token != TOKEN or not name.startswith(f"{USER}/"):
            raise HubError(403)

    def find(self, name, revision=None):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and self.token not in (TOKEN, READ_TOKEN)):
            raise HubError(404, "RepoNotFound")
        found = [commit for commit in repo.commits if revision in (None, "main", commit.sha)]
        if not found:
            raise HubError(404, "RevisionNotFound")
        return found[-1]

    def handle_whoami(self):
        self.require_token()
        self.send({"name": USER})

    def handle_create(self):
        payload = json.loads(self.body)
        name = f"{payload['organization']}/{payload['name']}"
        self.require_writer(name)
        if not (exists := name in self.server.repos):
            self.server.add(name, private=payload.get("visibility") == "private")
        self.send({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def handle_validate(self):
        header = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        names = enumerate(header.get("datasets", []))
        errors = [
            {"message": f'"datasets[{n}]" is not valid'}
            for n, name in names
            if not re.fullmatch(DATASET, name)
        ]
        self.send({"errors": errors}, 400 if errors else 200)

    def handle_check(self, name):
        self.require_writer(name)
        self.send({})

    def handle_info(self, name, revision):
        commit, repo = self.find(name, revision), self.server.repos[name]
        siblings = [{"rfilename": file} for file in commit.files]
        about = {"id": name, "sha": commit.sha, "private": repo.private, "siblings": siblings}
        self.send(about | {"cardData": repo.card})

    def handle_tree(self, name, revision, subfolder):
        if subfolder:
            raise HubError(404, "EntryNotFound")
        files = self.find(name, revision).files.items()
        self.send(
            [{"type": "file", "path": f, "size": len(data), "oid": compute_oid(f, data)} for f, data in files]
        )

    def handle_preupload(self, name):
        self.require_writer(name)
        known = {path: compute_oid(path, content) for path, content in self.find(name).files.items()}
        plans = [
            {"path": path, "uploadMode": "lfs" if path.endswith(LARGE) else "regular"}
            | {"shouldIgnore": False, "oid": known.get(path)}
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        self.send({"files": plans})

    def handle_batch(self, name):
        self.require_writer(name)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.storage:
                item["actions"] = {
                    "upload": {"href": f"{self.server.url}/storage/{item['oid']}?signed=secret"}
                }
        self.send({"objects": objects})

    def handle_store(self, digest):
        if hashlib.sha256(self.body).hexdigest() != digest:
            raise HubError(400)
        self.server.storage[digest] = self.body
        self.send({})

    def handle_commit(self, name):
        self.require_writer(name)
        (header, *changes), files = map(json.loads, self.body.splitlines()), dict(self.find(name).files)
        for kind, change in ((change["key"], change["value"]) for change in changes):
            if kind == "deletedFile":
                del files[change["path"]]
            elif kind == "lfsFile":
                files[change["path"]] = self.server.storage[change["oid"]]
            else:
                files[change["path"]] = base64.b64decode(change["content"])
        sha = self.server.repos[name].commit(header["value"]["summary"], files)
        self.send({"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha})

    def handle_resolve(self, name, revision, path):
        commit = self.find(name, revision)
        if path not in commit.files:
            raise HubError(404, "EntryNotFound")
        content = commit.files[path]
        self.send(content, headers={"X-Repo-Commit": commit.sha, "ETag": f'"{compute_oid(path, content)}"'})


@contextmanager
def run_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
