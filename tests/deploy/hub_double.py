"""A stand-in for the Hugging Face Hub on loopback, with only the routes that a download needs."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "owner/model"
COMMIT = "c" * 40
FILES = [
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors",
    "original/model.safetensors",
    "consolidated.safetensors",
    "pytorch_model.bin",
    "onnx/config.json",
    "1_Pooling/config.json",
]


class _Handler(BaseHTTPRequestHandler):
    """As on the Hub, anyone may list a gated model's files, and nobody is told that an unknown one does not exist."""

    def do_GET(self):
        self.server.requests.append(self.path)
        match self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/"):
            case ["owner", "model" | "gated"] | ["owner", "model" | "gated", "revision", "main"]:
                self._describe(self.server.main)
            case ["owner", "model", "revision", revision] if revision in (COMMIT, self.server.main):
                self._describe(revision)
            case ["owner", "model", "revision", _]:
                self._reply(404, "", {"X-Error-Code": "RevisionNotFound"})
            case ["owner", "model" | "gated", "tree", _]:
                tree = [
                    {"type": "file", "path": name, "size": len(self._text(name)), "oid": _digest(name)}
                    for name in FILES
                ]
                self._reply(200, json.dumps(tree))
            case ["owner", "model", "resolve", commit, *parts]:
                name, commit = "/".join(parts), self.server.main if commit == "main" else commit
                self._reply(200, self._text(name), {"X-Repo-Commit": commit, "ETag": _digest(name)})
            case ["owner", "gated", *_]:
                self._reply(401, "", {"X-Error-Code": "GatedRepo"})
            case _:
                self._reply(401, "", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _text(self, name):
        return json.dumps({"file": name} | (self.server.config if name == "config.json" else {}))

    def _describe(self, commit):
        self._reply(200, json.dumps({"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in FILES]}))

    def _reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and self.server.stalls and self.path.endswith(".safetensors"):
            self.server.closing.wait()
        elif self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def _digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


WEIGHTS_ETAG = _digest("model.safetensors")


@contextlib.contextmanager
def running_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.main, server.config = [], COMMIT, {"model_type": "llama"}
        server.stalls, server.closing = False, threading.Event()  # if it stalls, the weights never come
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
