"""As much of the Hub as its client needs to create, push to and download from a model repository."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

CUT, CUT_AFTER = "cut", "cut after doing the work"
"""Faults besides an HTTP status."""
LARGE = (".safetensors", ".parquet", ".bin")
_EXTRA_REQUESTS = r"DELETE .*|.*/(branch|commits)/.*|.*/refs|.*/tree/[^/]+/.+"
_EXTRA_FIELDS = ("private", "siblings", "lfs")
_REPO = r"([^/]+/[^/]+?)"


class Refusal(Exception):
    """As a fault too. Its arguments are a status, an error code, and maybe the server's words."""


@dataclass
class Repo:
    private: bool
    writers: set[str]
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    pulls: dict[str, str] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    parents: dict[str, str | None] = field(default_factory=dict)

    def commit(self, changes, branch="main", pull=False):
        """None deletes a file."""
        files = self.commits.get(self.branches.get(branch), {}) | changes
        sha = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[sha] = {name: content for name, content in files.items() if content is not None}
        self.parents[sha] = self.branches.get(branch)
        if pull:
            self.pulls[f"refs/pr/{len(self.pulls) + 1}"] = sha
        else:
            self.branches[branch] = sha
        return sha

    def resolve(self, revision):
        sha = (self.branches | self.tags | self.pulls).get(revision, revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


class Hub(ThreadingHTTPServer):
    """The token "hf_NAME" is the user NAME, who may write under that name. Any user may read a private repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests = {}, {}, []
        self.minimal = False
        """Serves only what no client can do without: no visibility, branches, history, or deleting of tags."""
        self.faults = {}
        """From a pattern of "METHOD path" to a status, a cut, or a function to call before replying."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def create(self, name, private):
        repo = self.repos[name] = Repo(private, {name.split("/")[0]})
        repo.commit({".gitattributes": b"*.safetensors filter=lfs"})
        return repo


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Quiet."""

    def respond(self):
        hub, path = self.server, urlsplit(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.user = self.headers.get("Authorization", "").partition("Bearer hf_")[2]
        self.pull = "create_pr=1" in urlsplit(self.path).query
        request = f"{self.command} {path}"
        hub.requests.append(request)
        fault = next((fault for pattern, fault in hub.faults.items() if re.search(pattern, request)), None)
        if fault == CUT:
            return
        try:
            if isinstance(fault, int):
                raise Refusal(fault, "")
            if isinstance(fault, Refusal):
                raise fault
            if hub.minimal and re.fullmatch(_EXTRA_REQUESTS, request):
                raise Refusal(404, "")
            if callable(fault):
                fault()
            status, content, headers = self.route(request)
        except Refusal as refusal:
            status, code, words = (*refusal.args, "refused")[:3]
            content, headers = {"error": words}, {"X-Error-Code": code}
        if fault == CUT_AFTER:
            return
        if hub.minimal and not isinstance(content, bytes):
            content = _plain(content, (*_EXTRA_FIELDS, *(["oid"] if "/preupload/" in path else [])))
            headers = headers if "/resolve/" in path else {}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def route(self, request):
        for pattern, action in {
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": self.validate,
            f"POST /api/models/{_REPO}/preupload/(.+)": self.preupload,
            rf"POST /{_REPO}\.git/info/lfs/objects/batch": self.batch,
            "PUT /blobs/(.+)": self.put,
            f"POST /api/models/{_REPO}/commit/(.+)": self.commit,
            f"(?:POST|DELETE) /api/models/{_REPO}/branch/(.+)": self.branch,
            f"(?:POST|DELETE) /api/models/{_REPO}/tag/(.+)": self.tag,
            f"GET /api/models/{_REPO}/tree/([^/]+)(/.+)?": self.tree,
            f"GET /api/models/{_REPO}/refs": self.refs,
            f"GET /api/models/{_REPO}/commits/(.+)": self.history,
            f"GET /api/models/{_REPO}(?:/revision/(.+))?": self.info,
            f"(?:GET|HEAD) /{_REPO}/resolve/([^/]+)/(.+)": self.download,
        }.items():
            if found := re.fullmatch(pattern, request):
                reply = action(*(unquote(part or "") for part in found.groups()))
                return reply if isinstance(reply, tuple) else (200, reply, {})
        raise Refusal(404, "")

    def repo(self, name, write=False):
        repo = self.server.repos.get(name)
        if not self.user and (write or not repo or repo.private):
            raise Refusal(401, "RepoNotFound")
        if not repo:
            raise Refusal(404, "RepoNotFound")
        if write and not self.pull and self.user not in repo.writers:
            raise Refusal(403, "")
        return repo

    def create(self):
        wanted = json.loads(self.body)
        owner = wanted["organization"] or self.user
        if not self.user or owner != self.user:
            raise Refusal(403 if self.user else 401, "")
        name = f"{owner}/{wanted['name']}"
        if not (exists := name in self.server.repos):
            self.server.create(name, wanted.get("visibility") == "private")
        return 409 if exists else 200, {"url": f"{self.server.url}/{name}"}, {}

    def validate(self):
        base = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1]).get("base_model", "")
        return (400, {"errors": [{"message": "base_model is no id"}]}, {}) if base.startswith("/") else {}

    def preupload(self, name, revision):
        present = self.repo(name, write=True).files(revision)

        def described(path):
            oid = _ids(present[path])[path.endswith(LARGE)] if path in present else None
            mode = "lfs" if path.endswith(LARGE) else "regular"
            return {"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid}

        return {"files": [described(file["path"]) for file in json.loads(self.body)["files"]]}

    def batch(self, name):
        # The files of a pull request name no branch.
        self.repo(name, write="ref" in json.loads(self.body))
        objects = json.loads(self.body)["objects"]
        return {
            "objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{o['oid']}"}}} for o in objects]
        }

    def put(self, oid):
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, name, branch):
        repo = self.repo(name, write=True)
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repo.resolve(branch)) != repo.resolve(branch):
            raise Refusal(412, "")
        contents = {
            "file": lambda value: base64.b64decode(value["content"]),
            "lfsFile": lambda value: self.server.blobs[value["oid"]],
            "deletedFile": lambda value: None,
        }
        changes = {line["value"]["path"]: contents[line["key"]](line["value"]) for line in lines}
        sha, url = repo.commit(changes, branch, self.pull), f"{self.server.url}/{name}"
        repo.descriptions[sha] = header["value"]["description"]
        pull = {"pullRequestUrl": f"{url}/discussions/{len(repo.pulls)}"} if self.pull else {}
        return {"commitUrl": f"{url}/commit/{sha}", "commitOid": sha} | pull

    def branch(self, name, branch):
        repo = self.repo(name, write=True)
        if self.command == "DELETE":
            del repo.branches[branch]
        elif branch in repo.branches:
            raise Refusal(409, "")
        else:
            repo.branches[branch] = repo.resolve(json.loads(self.body).get("startingPoint", "main"))
        return {}

    def tag(self, name, revision):
        repo = self.repo(name, write=True)
        if self.command == "DELETE":
            del repo.tags[revision]
        elif (tag := json.loads(self.body)["tag"]) in repo.tags:
            raise Refusal(409, "")
        else:
            repo.tags[tag] = repo.resolve(revision)
        return {}

    def tree(self, name, revision, folder):
        entries = []
        for path, content in self.repo(name).files(revision).items():
            oid, sha256 = _ids(content)
            lfs = {"oid": sha256, "size": len(content), "pointerSize": 130} if path.endswith(LARGE) else None
            entries.append({"type": "file", "path": path, "size": len(content), "oid": oid, "lfs": lfs})
        return [entry for entry in entries if f"/{entry['path']}".startswith(folder)]

    def history(self, name, revision):
        details = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        repo = self.repo(name)
        commits = [repo.resolve(revision)]
        while parent := repo.parents[commits[-1]]:
            commits.append(parent)
        return [{"id": sha, **details} for sha in commits]

    def refs(self, name):
        def listed(prefix, refs):
            return [{"name": name, "ref": prefix + name, "targetCommit": sha} for name, sha in refs.items()]

        repo = self.repo(name)
        found = {"branches": listed("refs/heads/", repo.branches), "tags": listed("refs/tags/", repo.tags)}
        return found | {"converts": [], "pullRequests": listed("", repo.pulls if "include_prs" in self.path else {})}

    def info(self, name, revision):
        repo = self.repo(name)
        sha = repo.resolve(revision or "main")
        siblings = [{"rfilename": path} for path in repo.commits[sha]]
        return {"id": name, "sha": sha, "private": repo.private, "siblings": siblings}

    def download(self, name, revision, path):
        repo = self.repo(name)
        headers = {"X-Repo-Commit": repo.resolve(revision)}
        if (content := repo.files(revision).get(path)) is None:
            return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}
        return 200, content, headers | {"ETag": f'"{_ids(content)[path.endswith(LARGE)]}"'}


def _plain(reply, left_out):
    if isinstance(reply, dict):
        return {key: _plain(value, left_out) for key, value in reply.items() if key not in left_out}
    return [_plain(item, left_out) for item in reply] if isinstance(reply, list) else reply


def _ids(content):
    """Git's, and LFS's."""
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest(), hashlib.sha256(content).hexdigest()
