"""The Helm chart, as far as it can be checked with no Kubernetes."""

import functools
import tomllib

import pytest
from kubernetes_validate import validate

from tests.deploy.chart import EXAMPLES, Release, helm
from tokenyard.worker.driver import MOUNTED_LIBRARIES

KUBERNETES = ("1.29", "1.37")  # the oldest that the chart allows, and the newest with schemas


@functools.cache
def example(name):
    return Release(EXAMPLES[name])


def selected(release, selector):
    return {name for name, pod in release.pods.items() if selector.items() <= pod["metadata"]["labels"].items()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_chart_passes_lint(name):
    linted = helm("lint", "--strict", values=EXAMPLES[name])
    assert linted.returncode == 0, linted.stdout + linted.stderr


@pytest.mark.parametrize(("name", "version"), [(name, KUBERNETES[-1]) for name in EXAMPLES] + [("full", KUBERNETES[0])])
def test_every_object_fits_the_schemas_of_kubernetes(name, version):
    built_in = [each for each in example(name).objects if "coreos.com" not in each["apiVersion"]]
    assert len(built_in) >= 9
    for each in built_in:
        validate(each, version, strict=True)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"device": "gpu"}, "device"),
        ({"applyChanges": "live"}, "applyChanges"),
        ({"frontend": {"tlsSecret": "tls"}, "monitoring": {"serviceMonitor": True}}, "tlsConfig.serverName"),
        ({"modle": "a/b"}, "modle"),
        ({"models": [{"workers": 2}]}, "model"),
        ({"secrets": {"clusterSecret": "short"}}, "clusterSecret"),
        ({"secrets": {"apiKeys": ["two keys"]}}, "apiKeys"),
        ({"frontend": {"replicas": 0}}, "replicas"),
        ({"frontend": {"replicas": 9}}, "maxReplicas"),
        ({"frontend": {"flags": {"api-key": "k"}}}, "api-key"),
        ({"frontend": {"files": {"config.toml": ""}}}, "config.toml"),
        ({"supervisor": {"flags": {"workers": "two"}}}, "workers"),
        ({"node": {"sharedMemory": "2 GB"}}, "sharedMemory"),
        ({"node": {"cacheSize": 40}}, "cacheSize"),
        ({"node": {"maxUnavailable": 0}}, "maxSurge"),
        ({"disruptionBudgets": {"nodes": 1}}, "nodes"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    refused = helm("template", values=values)
    assert refused.returncode != 0
    assert named in refused.stderr


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_selector_finds_the_pods_of_its_name(name):
    release = example(name)
    for kind in ("Deployment", "Service", "PodDisruptionBudget"):
        for component, each in release.all(kind).items():
            selector = each["spec"]["selector"]
            assert selected(release, selector.get("matchLabels", selector)) == {component}


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_port_and_volume_that_is_named_exists(name):
    release = example(name)
    for component, pod in release.pods.items():
        containers = pod["spec"]["containers"]
        ports = {port["name"] for each in containers for port in each.get("ports", [])}
        served = release.all("Service").get(component, {"spec": {"ports": []}})["spec"]["ports"]
        assert {port["targetPort"] for port in served} <= ports
        probes = [probe for each in containers for key, probe in each.items() if key.endswith("Probe")]
        assert {probe[way]["port"] for probe in probes for way in ("httpGet", "tcpSocket") if way in probe} <= ports
        mounted = {mount["name"] for each in containers for mount in each.get("volumeMounts", [])}
        assert mounted == {volume["name"] for volume in pod["spec"].get("volumes", [])}


def test_pods_get_no_root_no_token_and_no_variables_from_services():
    for pod in example("default").pods.values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert pod["spec"]["automountServiceAccountToken"] is pod["spec"]["enableServiceLinks"] is False


def test_the_supervisor_can_see_the_processes_and_sockets_of_the_head():
    release = example("default")
    assert release.pods["head"]["spec"]["shareProcessNamespace"]
    for name in ("head", "supervisor"):
        assert {"name": "tmp", "mountPath": "/tmp"} in release.containers[name]["volumeMounts"]


def test_the_head_keeps_its_state_on_a_claim_unless_it_is_given_a_volume():
    def volume_of(release):
        head = release.containers["head"]
        [mount] = [each for each in head["volumeMounts"] if f"--state-dir={each['mountPath']}" in head["args"]]
        return next(each for each in release.pods["head"]["spec"]["volumes"] if each["name"] == mount["name"])

    release = Release({"head": {"stateStorageClass": "fast"}})
    claim = release.all("PersistentVolumeClaim")["head"]
    assert volume_of(release)["persistentVolumeClaim"] == {"claimName": claim["metadata"]["name"]}
    assert claim["spec"]["storageClassName"] == "fast"
    release = Release({"head": {"stateVolume": {"emptyDir": {}}}})
    assert volume_of(release) == {"name": "state", "emptyDir": {}}
    assert not release.all("PersistentVolumeClaim")


def test_a_pod_is_not_killed_before_it_has_had_its_time_to_drain():
    pods = Release({"frontend": {"preStopSeconds": 60}, "node": {"drainSeconds": 900}}).pods
    assert pods["frontend"]["spec"]["terminationGracePeriodSeconds"] > 60 + 300
    assert pods["node"]["spec"]["terminationGracePeriodSeconds"] > 900


@pytest.mark.parametrize(("name", "gpus"), [("default", 1), ("full", 4), ("small", 0)])
def test_a_node_offers_ray_the_gpus_that_it_asks_of_kubernetes(name, gpus):
    node = example(name).containers["node"]
    assert node["resources"].get("limits", {}).get("nvidia.com/gpu", 0) == gpus
    assert f"--num-gpus={gpus}" in node["args"]


@pytest.mark.parametrize(
    ("node", "requested"),
    [
        ({}, "25Gi"),
        ({"cacheSize": "150Gi", "resources": {"requests": None}}, "150Gi"),
        ({"resources": {"requests": {"ephemeral-storage": "9Gi"}}}, "9Gi"),
        ({"resources": {"limits": {"ephemeral-storage": "9Gi"}}}, None),  # Kubernetes then requests the limit
        ({"cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}}}, None),
    ],
)
def test_a_node_asks_for_disk_for_the_weights_unless_it_has_a_volume_or_its_own_figure(node, requested):
    assert Release({"node": node}).containers["node"]["resources"]["requests"].get("ephemeral-storage") == requested


@pytest.mark.parametrize(
    ("values", "paths"),
    [
        ({}, [str(MOUNTED_LIBRARIES)]),
        ({"node": {"env": [{"name": "LD_LIBRARY_PATH", "value": "/mine"}]}}, ["/mine"]),
        ({"node": {"libraryPath": ""}}, []),
        ({"device": "cpu"}, []),
    ],
)
def test_a_gpu_node_looks_for_the_driver_where_gke_mounts_it(values, paths):
    variables = Release(values).containers["node"]["env"]
    assert [each["value"] for each in variables if each["name"] == "LD_LIBRARY_PATH"] == paths


def test_an_upgrade_leaves_the_number_of_pods_to_their_autoscaler():
    assert "replicas" not in example("default").all("Deployment")["frontend"]["spec"]
    assert example("small").all("Deployment")["frontend"]["spec"]["replicas"] == 1
    assert "replicas" not in Release({"node": {"replicas": None}}).all("Deployment")["node"]["spec"]


def restarts_from_default(values):
    def state(release):
        return release.pods | {"supervisor": release.all("ConfigMap")["supervisor"]["data"]["checksum"]}

    before, after = state(example("default")), state(Release(values))
    return {name for name in before if before[name] != after[name]}


@pytest.mark.parametrize(
    ("values", "restarted"),
    [
        ({}, set()),
        ({"frontend": {"replicas": 3}, "node": {"replicas": 3}, "monitoring": {"serviceMonitor": True}}, set()),
        ({"supervisor": {"flags": {"workers": 3}}}, {"supervisor"}),
        ({"model": "Qwen/Qwen3-8B"}, {"frontend", "supervisor"}),
        ({"frontend": {"files": {"chat.jinja": "hello"}}}, {"frontend"}),
        ({"secrets": {"apiKeys": ["new"]}}, {"frontend"}),
        ({"secrets": {"hfToken": "new"}}, {"frontend", "supervisor", "node"}),
        ({"secrets": {"clusterSecret": "n" * 32}}, {"frontend", "router", "head", "node"}),
    ],
)
def test_a_change_restarts_only_what_it_must(values, restarted):
    assert restarts_from_default(values) == restarted


def test_any_text_or_number_reaches_the_config_file_as_it_was_given():
    flags = {"served-model-name": 'a "b" <c> \\ é\n#', "kv-cache-memory-bytes": 80 * 10**9, "simulated-step-ms": 0.5}
    flags |= {"reproducible": True, "hf-overrides": '{"rope_theta": 1e6}'}
    config = Release({"supervisor": {"flags": flags}}).all("ConfigMap")["supervisor"]["data"]["config.toml"]
    assert repr({name: tomllib.loads(config)[name] for name in flags}) == repr(flags)


def test_only_the_api_and_the_metrics_can_be_reached_from_outside_the_release():
    release = example("full")
    policies = {name: each["spec"] for name, each in release.all("NetworkPolicy").items()}
    internal = policies.pop("internal")
    assert selected(release, internal["podSelector"]["matchLabels"]) == set(release.pods)
    assert internal["ingress"] == [{"from": [{"podSelector": internal["podSelector"]}]}]
    clients, scrapers = (EXAMPLES["full"]["networkPolicy"][who] for who in ("clients", "scrapers"))
    assert {name: each["ingress"] for name, each in policies.items()} == {
        "frontend": [{"ports": [{"port": 8000}], "from": clients + scrapers}],
        "router": [{"ports": [{"port": 7001}], "from": scrapers}],
    }


def test_the_service_monitor_scrapes_both_kinds_of_series_with_a_valid_key():
    release = example("full")
    frontend, router = release.all("ServiceMonitor")["metrics"]["spec"]["endpoints"]
    for name, endpoint in {"frontend": frontend, "router": router}.items():
        assert endpoint["port"] in {port["name"] for port in release.all("Service")[name]["spec"]["ports"]}
        labels = {each["targetLabel"]: each["replacement"] for each in endpoint["relabelings"]}
        assert labels == {"job": "serving/tokenyard", "component": name}
    assert release.secrets[frontend["authorization"]["credentials"]["key"]] in release.secrets["api-keys"].split()


def test_a_releases_alerts_are_about_that_release_alone():
    (group,) = example("full").all("PrometheusRule")["alerts"]["spec"]["groups"]
    for rule in group["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count('{job="serving/tokenyard"') > 0


@pytest.mark.parametrize(("name", "scheme"), [("default", "HTTP"), ("full", "HTTPS")])
def test_the_probes_speak_tls_where_the_frontends_do(name, scheme):
    frontend = example(name).containers["frontend"]
    assert [probe["httpGet"]["scheme"] for key, probe in frontend.items() if key.endswith("Probe")] == [scheme] * 3
    assert any(word.startswith("--ssl-certfile") for word in frontend["args"]) == (scheme == "HTTPS")


def test_prometheus_scrapes_the_frontends_alone_over_tls():
    endpoints = example("full").all("ServiceMonitor")["metrics"]["spec"]["endpoints"]
    assert {each["port"]: each.get("scheme") for each in endpoints} == {"http": "https", "metrics": None}


def test_a_release_that_reloads_gets_new_models_in_its_files_and_restarts_nothing():
    before, after = example("full"), Release(EXAMPLES["full"] | {"models": [{"model": "other/model"}]})
    assert after.pods == before.pods
    checksums = [each.all("ConfigMap")["supervisor"]["data"]["checksum"] for each in (before, after)]
    assert checksums[0] == checksums[1]
    for name in ("frontend", "supervisor"):
        assert "other/model" in after.all("ConfigMap")[name]["data"]["config.toml"]


def test_pods_with_ipv6_addresses_listen_on_them():
    containers = Release({"ipv6": True}).containers
    assert all("--host=::" in containers[name]["args"] for name in ("frontend", "router"))
    assert "--ray-address=[$(POD_IP)]:6379" in containers["supervisor"]["args"]
