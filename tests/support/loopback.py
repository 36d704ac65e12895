"""As much of the Hub's HTTP interface as the real client needs, on 127.0.0.1, with faults on request."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

USER = "team"
WRITER, READER = "loopback-token-that-writes", "loopback-token-that-reads"
#: A fault is a status code, a Refusal, a function to call first, or hanging up before or after the request's effect.
DROP, DROP_AFTER = "drop", "drop after"
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


class Refusal(Exception):
    def __init__(self, status, code="", message=None, headers=None):
        self.status, self.code, self.headers = status, code, headers or {}
        self.message = message or f"refused {code}"


@dataclass
class Commit:
    sha: str
    files: dict
    message: str
    description: str = ""


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def commit(self, ref, files, message, description=""):
        digests = sorted((name, hashlib.sha1(data).hexdigest()) for name, data in files.items())
        sha = hashlib.sha1(repr((len(self.commits), digests)).encode()).hexdigest()
        self.commits[sha], self.refs[ref] = Commit(sha, files, message, description), sha
        return self.commits[sha]

    def at(self, revision="main"):
        if self.refs.get(revision, revision) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return self.commits[self.refs.get(revision, revision)]


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests, self.faults = {}, {}, [], {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, repo_id, files=None, private=False):
        """A repository, with the content of a folder or a dict."""
        if files is not None and not isinstance(files, dict):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        self.repos[repo_id] = Repo(private)
        self.repos[repo_id].commit("main", {".gitattributes": b"", **(files or {})}, "initial commit")

    def files(self, repo_id, revision="main"):
        return self.repos[repo_id].at(revision).files

    def fail(self, part_of_path, fault, times=10**6):
        self.faults[part_of_path] = [fault, times]

    def next_fault(self, path):
        for part, entry in self.faults.items():
            if part in path and entry[1] > 0:
                entry[1] -= 1
                return entry[0]
        return None


def is_large(name):
    return name.endswith((".safetensors", ".gguf", ".png"))


def object_id(name, data):
    return (hashlib.sha256(data) if is_large(name) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("POST /api/repos/create", "create"),
        ("POST /api/validate-yaml", "validate"),
        (f"POST /api/models/{REPO}/branch/(?P<revision>[^/]+)", "branch"),
        (f"POST /api/models/{REPO}/preupload/(?P<revision>[^/]+)", "preupload"),
        (f"POST /api/models/{REPO}/commit/(?P<revision>[^/]+)", "commit"),
        (f"POST /{REPO}.git/info/lfs/objects/batch", "batch"),
        (r"PUT /blobs/(?P<oid>\w+)", "blob"),
        (f"GET /api/models/{REPO}(/revision/(?P<revision>[^/]+))?", "info"),
        (f"GET /api/models/{REPO}/tree/(?P<revision>[^/]+)(/(?P<path>.+))?", "tree"),
        (f"(GET|HEAD) /{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
        (f"GET /api/models/{REPO}/xet-write-token/[^/]+", "xet_token"),
        (r"POST /v1/(xorbs/default/\w+|shards)", "xet_store"),
    )

    def log_message(self, *args):
        pass

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def serve(self):
        address = urlsplit(self.path)
        self.body, self.query, self.extra = self.read_body(), parse_qs(address.query), {}
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        line = f"{self.command} {address.path}"
        self.server.requests.append(line)
        fault = self.server.next_fault(line)
        try:
            if isinstance(fault, int):
                raise Refusal(fault)
            if isinstance(fault, Refusal):
                raise fault
            if callable(fault):
                fault()
            status, answer = 200, None if fault == DROP else self.route(line)
        except Refusal as refusal:
            status, answer = refusal.status, {"error": refusal.message, "url": self.extra.pop("url", "")}
            self.extra |= {"X-Error-Code": refusal.code, **refusal.headers}
        if fault in (DROP, DROP_AFTER):
            return
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "Content-Type": "application/json", **self.extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def route(self, line):
        for pattern, name in self.ROUTES:
            if match := re.fullmatch(pattern, line):
                return getattr(self, name)(**{k: unquote(v) for k, v in match.groupdict().items() if v})
        raise Refusal(404, "RepoNotFound")

    def may_write(self, repo):
        if self.token not in (WRITER, READER):
            raise Refusal(401)
        if self.token != WRITER or not (repo.startswith(f"{USER}/") or "create_pr" in self.query):
            raise Refusal(403)

    def find(self, repo):
        found = self.server.repos.get(repo)
        if found is None or (found.private and self.token not in (WRITER, READER)):
            raise Refusal(404, "RepoNotFound")
        return found

    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization'] or USER}/{request['name']}"
        self.may_write(repo)
        if repo in self.server.repos:
            self.extra["url"] = f"{self.server.url}/{repo}"
            raise Refusal(409)
        self.server.add(repo, private=bool(request.get("private")) or request.get("visibility") == "private")
        return {"url": f"{self.server.url}/{repo}"}

    def validate(self):
        content = json.loads(self.body)["content"]
        if content.startswith("---") and not isinstance(yaml.safe_load(content.split("\n---")[0]), dict):
            raise Refusal(400)
        return {"warnings": []}

    def branch(self, repo, revision):
        self.may_write(repo)
        self.find(repo).refs.setdefault(revision, self.find(repo).at().sha)
        return {}

    def preupload(self, repo, revision):
        self.may_write(repo)
        held, answers = self.find(repo).at(revision).files, []
        for name in (file["path"] for file in json.loads(self.body)["files"]):
            mode, oid = "lfs" if is_large(name) else "regular", object_id(name, held[name]) if name in held else None
            ignored = any(fnmatch(name, rule) for rule in held.get(".gitignore", b"").decode().split())
            answers.append({"path": name, "uploadMode": mode, "shouldIgnore": ignored, "oid": oid})
        return {"files": answers}

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        return {"objects": objects}

    def blob(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400)
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, repo, revision):
        self.may_write(repo)
        found = self.find(repo)
        head = found.at(revision)
        header, *operations = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", head.sha) != head.sha:
            raise Refusal(412)
        files = dict(head.files)
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            else:  # Xet's chunks are not put together again
                files[value["path"]] = self.server.blobs.get(value["oid"], b"xet:" + value["oid"].encode())
        number = 1 + sum(ref.startswith("refs/pr/") for ref in found.refs)
        ref = f"refs/pr/{number}" if "create_pr" in self.query else revision
        sha = found.commit(ref, files, header["value"]["summary"], header["value"].get("description", "")).sha
        url = f"{self.server.url}/{repo}"
        return {"commitOid": sha, "commitUrl": f"{url}/commit/{sha}", "pullRequestUrl": f"{url}/discussions/{number}"}

    def info(self, repo, revision="main"):
        head = self.find(repo).at(revision)
        siblings = [{"rfilename": name} for name in head.files]
        return {"id": repo, "sha": head.sha, "private": self.find(repo).private, "siblings": siblings}

    def tree(self, repo, revision, path=""):
        files = {name: data for name, data in self.find(repo).at(revision).files.items() if name.startswith(path)}
        if not files:
            raise Refusal(404, "EntryNotFound")
        return [{"type": "file", "path": n, "size": len(d), "oid": object_id(n, d)} for n, d in files.items()]

    def resolve(self, repo, revision, path):
        head = self.find(repo).at(revision)
        self.extra["X-Repo-Commit"] = head.sha
        if path not in head.files:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{object_id(path, head.files[path])}"'
        data = head.files[path]
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return data[int(part[1]) : int(part[2]) + 1]
        return data

    def xet_token(self, repo):
        self.may_write(repo)
        expiry = int(time.time()) + 3600
        self.extra = {"X-Xet-Cas-Url": self.server.url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": expiry}
        return {"casUrl": self.server.url, "accessToken": "xet", "exp": expiry}

    def xet_store(self):
        return {"was_inserted": True, "result": 1}
