"""Renders the Helm chart, and works out what Kubernetes would run for each of its containers."""

import base64
import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.tools import require

CHART = Path(__file__).parents[2] / "deploy/helm/tokenyard"

EXAMPLES = {
    "default": {},
    "small": {
        "device": "cpu",
        "flags": {"served-model-name": "small"},
        "frontend": {"replicas": 1, "autoscaling": {"enabled": False}},
        "supervisor": {"flags": {"engine": "simulated", "workers": 2, "prefill-workers": 1}},
        "networkPolicy": {"enabled": False},
        "disruptionBudgets": {"frontend": None, "node": None},
    },
    "full": {
        "image": {"repository": "registry.example/tokenyard", "tag": "7", "pullSecrets": [{"name": "registry"}]},
        "models": [
            {"model": "Qwen/Qwen3-32B", "tensor-parallel": 2, "min-workers": 1, "max-workers": 4},
            {"model": "/models/embedder", "name": "embedder", "workers": 1},
        ],
        "applyChanges": "reload",
        "secrets": {"apiKeys": ["first", "second"], "adminKeys": ["admin"], "hfToken": "token"},
        "frontend": {
            "flags": {"allowed-origins": ["https://app.example"], "chat-template": "/etc/tokenyard/chat.jinja"},
            "files": {"chat.jinja": "{{ messages[0].content }}\n"},
            "service": {"type": "LoadBalancer", "port": 80, "annotations": {"internal": "true"}},
            "tlsSecret": "certificate",
            "podAnnotations": {"team": "serving"},
        },
        "router": {"extraArgs": ["--disaggregate", "always"]},
        "head": {"priorityClassName": "high", "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]},
        "supervisor": {"extraArgs": ["--kv-transfer=plain"]},
        "node": {
            "replicas": 3,
            "gpus": 4,
            "maxSurge": "25%",
            "maxUnavailable": 0,
            "cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}},
            "resources": {"limits": {"memory": "256Gi"}},
            "nodeSelector": {"gpu": "h100"},
            "runtimeClassName": "nvidia",
            "extraArgs": ["--num-cpus=16"],
        },
        "extraVolumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "extraVolumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
        "networkPolicy": {
            "clients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}],
            "scrapers": [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}],
        },
        "disruptionBudgets": {"head": 0, "frontend": "25%"},
        "monitoring": {
            "serviceMonitor": True,
            "prometheusRule": True,
            "dashboard": True,
            "labels": {"release": "p"},
            "tlsConfig": {"serverName": "llm.example"},
        },
    },
}


class Process(NamedTuple):
    argv: list[str]
    env: dict[str, str]


def helm(*arguments, values):
    command = [require("helm"), *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


class Release:
    """The rendered objects of one release. Its Services are tokenyard-frontend, tokenyard-router and tokenyard-head."""

    def __init__(self, values, *flags):
        rendered = helm("template", "tokenyard", "--namespace", "serving", *flags, values=values)
        assert rendered.returncode == 0, rendered.stderr
        self.objects = list(filter(None, yaml.safe_load_all(rendered.stdout)))

    def all(self, kind):
        """The objects of one kind, by the last word of their names."""
        return {each["metadata"]["name"].split("-")[-1]: each for each in self.objects if each["kind"] == kind}

    @property
    def pods(self):
        return {name: deployment["spec"]["template"] for name, deployment in self.all("Deployment").items()}

    @property
    def containers(self):
        """The containers by name: frontend, router, head, supervisor (which is in the head's pod) and node."""
        return {each["name"]: each for pod in self.pods.values() for each in pod["spec"]["containers"]}

    @property
    def secrets(self):
        return {key: base64.b64decode(text).decode() for key, text in self.all("Secret")["secrets"]["data"].items()}

    def process(self, name, pod_ip, folder):
        """What a container runs. Its ConfigMap's files are written under `folder`, where its arguments name them.

        The head's volume is there too.
        """
        container = self.containers[name]
        env = {each["name"]: value for each in container["env"] if (value := self._value(each, pod_ip)) is not None}
        mounted = Path(folder, name)
        mounted.mkdir(exist_ok=True)
        for file, text in self.all("ConfigMap").get(name, {}).get("data", {}).items():
            (mounted / file).write_text(text.replace("/etc/tokenyard", str(mounted)))
        words = (word.replace("/etc/tokenyard", str(mounted)) for word in container["command"] + container["args"])
        words = (word.replace("/var/lib/tokenyard", str(mounted / "state")) for word in words)
        return Process([re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words], env)

    def _value(self, variable, pod_ip):
        match variable:
            case {"value": value}:
                return value
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return pod_ip
            case {"valueFrom": {"secretKeyRef": {"key": key, "optional": optional}}}:
                return self.secrets.get(key) if optional else self.secrets[key]
            case {"valueFrom": {"configMapKeyRef": {"name": name, "key": key}}}:
                return self.all("ConfigMap")[name.split("-")[-1]]["data"][key]
        raise ValueError(f"{variable} has a source that these tests do not know.")
