"""A real Prometheus, set up as compose sets it up, scrapes a real fleet and answers the dashboard's queries."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from typing import NamedTuple

import openai
import pytest
import yaml

from tests.deploy.chart import CHART
from tests.deploy.compose import DEPLOY
from tests.e2e.fleet import TOKENYARD, serving
from tests.tools import require
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

KEY = "a-key"
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
(ALERTS,) = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())["groups"]
GRAFANA_VARIABLES = {"$job": "tokenyard", "$model": ".*", "$__rate_interval": "5m"}


class Addresses(NamedTuple):
    frontend: str
    router: str
    router_metrics: str
    prometheus: str


def free_addresses():
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in Addresses._fields]
        return Addresses(*(f"127.0.0.1:{each.getsockname()[1]}" for each in taken))


def get(url):
    """The answer to a GET, or None until the server is up and ready."""
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {KEY}"})) as answer:
            return answer.read().decode() or " "
    except (ConnectionError, urllib.error.URLError):
        return None


def query(at, expression):
    for variable, value in GRAFANA_VARIABLES.items():
        expression = expression.replace(variable, value)
    answer = get(f"http://{at.prometheus}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
    assert answer, f"Prometheus refused {expression}"
    return json.loads(answer)["data"]["result"]


def use(client):
    for _ in range(2):
        client.completions.create(model="small", prompt="Say the same thing again. " * 10, max_tokens=8)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="absent", prompt="Hello")


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, env=os.environ | {"TOKENYARD_SECRET": "s" * 32}) as process:
        try:
            yield
        finally:
            process.terminate()


def prometheus_command(at, folder):
    config = (DEPLOY / "monitoring/prometheus.yaml").read_text()
    here = {"frontend:8000": at.frontend, "router:7001": at.router_metrics, "/run/secrets": str(folder), ": 5s": ": 1s"}
    for in_compose, in_test in here.items():
        config = config.replace(in_compose, in_test)
    (folder / "prometheus.yaml").write_text(config)
    (folder / "api-key").write_text(KEY)
    shutil.copy(CHART / "monitoring/alerts.yaml", folder)
    flags = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"
    return require("prometheus"), *flags, f"--web.listen-address={at.prometheus}"


@pytest.fixture(scope="module")
def at(smollm2, tmp_path_factory):
    """The addresses of a fleet that has been scraped both before and after some requests."""
    at = free_addresses()
    port = {name: address.split(":")[1] for name, address in at._asdict().items()}
    model = smollm2, "--served-model-name=small", f"--router={at.router}"
    with (
        running(*prometheus_command(at, tmp_path_factory.mktemp("prometheus"))),
        running(TOKENYARD, "router", "--port", port["router"], "--metrics-port", port["router_metrics"]),
        running(TOKENYARD, "worker", *model, "--engine=simulated"),
        running(TOKENYARD, "frontend", *model, "--port", port["frontend"], "--api-key", KEY),
    ):
        wait_until(lambda: get(f"http://{at.frontend}/health") and get(f"http://{at.prometheus}/-/ready"), 120)
        wait_until(
            lambda: query(at, "tokenyard_requests_total and on () count_over_time(tokenyard_worker_blocks[1m]) > 1")
        )
        with openai.OpenAI(base_url=f"http://{at.frontend}/v1", api_key=KEY) as client:
            use(client)
        wait_until(lambda: query(at, 'tokenyard_refusals_total{status="404"} > 0'))
        yield at


def assert_promtool_accepts(metrics):
    assert "tokenyard_" in metrics
    metrics = metrics.replace("vllm:", "vllm_")  # promtool frowns on the colon, which is vLLM's choice
    checked = subprocess.run([require("promtool"), "check", "metrics"], input=metrics, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize("component", ["frontend", "router_metrics"])
def test_promtool_accepts_a_components_metrics(at, component):
    assert_promtool_accepts(get(f"http://{getattr(at, component)}/metrics"))


def test_promtool_accepts_the_merged_metrics_of_serve(smollm2):
    with serving(smollm2, "--engine=simulated", "--frontends=2", "--served-model-name=small") as server:
        use(server.client)
        metrics = get(f"{server.url}/metrics")
    assert "tokenyard_requests_total" in metrics
    assert "tokenyard_worker_blocks" in metrics
    assert_promtool_accepts(metrics)


def test_every_query_of_the_dashboard_has_a_number_and_the_labels_of_its_legend(at):
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    assert targets
    for target in targets:
        results = query(at, target["expr"])
        assert any(each["value"][1] != "NaN" for each in results), target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= set(results[0]["metric"])


def test_every_selector_of_the_dashboard_and_the_alerts_finds_a_series(at):
    expressions = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    expressions += [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    expressions += [rule["expr"] for rule in ALERTS["rules"]]
    selectors = set(re.findall(r"\b(?:tokenyard_\w+|up\b)(?:{[^}]*})?", "\n".join(expressions)))
    assert selectors
    assert [selector for selector in selectors if not query(at, selector)] == []


def test_no_series_is_scraped_from_both_components(at):
    exported = query(at, 'count by (__name__, component) ({__name__=~"tokenyard_.+"})')
    names = [each["metric"]["__name__"] for each in exported]
    assert {each["metric"]["component"] for each in exported} == {"frontend", "router"}
    assert len(names) == len(set(names))


def test_prometheus_loads_the_alerts_and_finds_the_fleet_up(at):
    (loaded,) = json.loads(get(f"http://{at.prometheus}/api/v1/rules"))["data"]["groups"]
    expressions = {rule["name"]: rule["query"] for rule in loaded["rules"]}
    for alert in ("TokenyardFrontendsDown", "TokenyardRouterDown", "TokenyardNoWorkers"):
        assert query(at, expressions[alert]) == []
