"""Where the chart's secrets come from, and who gets them."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.deploy.chart import Release


def api_holding(release):
    """By path, as much of Kubernetes' API as helm asks for: the kinds of the release's objects, and its Secret."""
    resources = {}
    for version, kind in {(each["apiVersion"], each["kind"]) for each in release.objects}:
        resources.setdefault(version, []).append({"name": f"{kind.lower()}s", "kind": kind, "namespaced": True})
    groups = [(version, *version.split("/")) for version in resources if version != "v1"]
    return {
        "/version": {"major": "1", "minor": "36", "gitVersion": "v1.36.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": [{"name": g, "versions": [{"groupVersion": both, "version": v}]} for both, g, v in groups]},
        "/api/v1/namespaces/serving/secrets/tokenyard-secrets": release.all("Secret")["secrets"],
    } | {
        f"/api/{version}" if version == "v1" else f"/apis/{version}": {"groupVersion": version, "resources": kinds}
        for version, kinds in resources.items()
    }


@contextlib.contextmanager
def kubernetes(answers, folder):
    """Serves a stand-in for Kubernetes' API, and yields the flags that point helm at it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(self.path.partition("?")[0])
            self.send_response(200 if answer else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {
            "clusters": [{"name": "double", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "double", "context": {"cluster": "double"}}],
            "current-context": "double",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        try:
            yield (
                "--dry-run=server",
                "--take-ownership",
                "--disable-openapi-validation",
                f"--kubeconfig={folder / 'kubeconfig'}",
            )
        finally:
            server.shutdown()


def test_each_install_generates_secrets_of_its_own():
    generated = [
        release.secrets[key]
        for release in (Release({}), Release({}))
        for key in ("cluster-secret", "api-keys", "admin-keys")
    ]
    assert len(set(generated)) == 6
    assert min(map(len, generated)) >= 32


def test_an_upgrade_keeps_the_generated_secrets_and_takes_the_given_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path))
    installed = Release({})
    with kubernetes(api_holding(installed), tmp_path) as flags:
        assert Release({}, *flags).secrets == installed.secrets
        rotated = Release({"secrets": {"apiKeys": ["new", "old"]}}, *flags)
    assert rotated.secrets == installed.secrets | {"api-keys": "new old", "metrics-key": "new"}


def test_an_existing_secret_takes_the_place_of_the_charts():
    release = Release({"secrets": {"existingSecret": "mine"}, "monitoring": {"serviceMonitor": True}})
    assert not release.all("Secret")
    assert '"mine"' in json.dumps(release.objects)
    assert "tokenyard-secrets" not in json.dumps(release.objects)


def test_secrets_are_written_only_in_the_secret_and_keys_reach_only_the_frontends(tmp_path):
    secrets = {"clusterSecret": "hidden-" * 5, "apiKeys": ["hidden-api"], "adminKeys": ["hidden-admin"]}
    release = Release({"secrets": secrets | {"hfToken": "hidden-token"}})
    assert "hidden" not in json.dumps(release.objects)
    held = {name: set(release.process(name, "192.0.2.1", tmp_path).env.values()) for name in release.containers}
    assert {name for name in held if "hidden-" * 5 in held[name]} == set(held)
    assert {name for name in held if "hidden-token" in held[name]} == {"frontend", "supervisor", "node"}
    assert {name for name in held if {"hidden-api", "hidden-admin"} & held[name]} == {"frontend"}


def test_an_existing_secret_may_lack_admin_keys_but_never_api_keys():
    variables = Release({"secrets": {"existingSecret": "mine"}}).containers["frontend"]["env"]
    sources = [each["valueFrom"]["secretKeyRef"] for each in variables if "secretKeyRef" in each["valueFrom"]]
    assert {source["key"] for source in sources if not source["optional"]} == {"cluster-secret", "api-keys"}
