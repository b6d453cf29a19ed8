"""As much of the Hugging Face Hub's HTTP interface as downloads and uploads use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_dummy_token"


class HubServer(ThreadingHTTPServer):
    """`repos` maps `owner/name@revision` to its files."""

    def __init__(self, repos=None, lists_trees=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.private, self.downloaded = repos or {}, {}, []
        self.lists_trees, self.refusals = lists_trees, {}  # by repository: an error's code and its message
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(Path("hub-home").absolute()),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def find(self, repo, revision):
        """The commit and its files."""
        for name, files in self.repos.items():
            if name == f"{repo}@{revision}" or _sha(name.encode()) == revision:
                return _sha(name.encode()), files
        return None, None


def _sha(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        path = urlsplit(self.path).path
        api = re.fullmatch(r"/api/\w+/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?", path)
        file = re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        repo, action, revision = (api or file).groups()[:3] if api or file else (None,) * 3
        commit, files = self.server.find(repo, unquote(revision or "main"))
        name = file and unquote(file[4])
        if files is None:
            self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        elif file and repo in self.server.refusals:
            code, message = self.server.refusals[repo]
            self.reply({"error": message}, 403, X_Error_Code=code, X_Error_Message=message)
        elif action == "tree" and not self.server.lists_trees:
            self.reply({}, 404)
        elif action == "tree":
            self.reply(
                [{"type": "file", "path": n, "size": len(c), "oid": _sha(c)} for n, c in files.items()]
            )
        elif api:
            siblings = [{"rfilename": name} for name in files]
            self.reply(
                {"id": repo, "sha": commit, "private": self.server.private.get(repo), "siblings": siblings}
            )
        elif name in files:
            if self.command == "GET":
                self.server.downloaded.append(name)
            self.reply(files[name], X_Repo_Commit=commit, ETag=f'"{_sha(files[name])}"')
        else:
            self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid credentials"}, 401)
        elif path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            status = 409 if f"{repo}@main" in self.server.repos else 200
            self.server.repos.setdefault(f"{repo}@main", {})
            self.server.private.setdefault(
                repo, bool(asked.get("private")) or asked.get("visibility") == "private"
            )
            self.reply({"url": f"{self.server.url}/{repo}"}, status)
        elif "/preupload/" in path:
            files = json.loads(body)["files"]
            self.reply(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files
                    ]
                }
            )
        elif "/commit/" in path:
            repo = "/".join(path.split("/")[3:5])
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.repos[f"{repo}@main"][line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
            self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})
