"""Runs the commands of a `ray up` file in a home of their own, where the programs that they start only record calls."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from tests.deploy.chart import Process
from tests.tools import require
from tests.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]
FILES = sorted((CHECKOUT / "deploy/ray").glob("*.yaml"))

_RECORDER = f"""#!{sys.executable} -S
import json, os, sys, time
with open(os.path.expanduser("~/calls"), "a") as calls:
    print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], dict(os.environ)]), file=calls)
if sys.argv[1] == "serve":
    time.sleep(120)
"""


class Machine:
    def __init__(self, file, home, settings):
        require("start-stop-daemon")
        self._config = yaml.safe_load(file.read_text())
        self._home = home
        self.folder = home / "tokenyard"
        (self.folder / "venv/bin").mkdir(parents=True)
        for program in ("tokenyard", "ray", "pip"):
            (self.folder / "venv/bin" / program).write_text(_RECORDER)
            (self.folder / "venv/bin" / program).chmod(0o755)
        copies = {local: home / remote.removeprefix("~/") for remote, local in self._config["file_mounts"].items()}
        shutil.copy(CHECKOUT / "deploy/ray/machine.sh", copies["deploy/ray/machine.sh"])
        copies["deploy/.env"].write_text("".join(f"{name}='{value}'\n" for name, value in settings.items()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run("~/tokenyard/machine.sh stop")

    def install(self):
        """Runs the script's install, and returns the calls that it made."""
        self._run("~/tokenyard/machine.sh install")
        return self._calls()

    def start(self, kind):
        """Runs the start commands of a "head" or a "worker", and returns the calls that they made."""
        (self._home / "calls").write_text("")
        for command in self._config[f"{kind}_start_ray_commands"]:
            self._run(command)
        wait_until(lambda: kind != "head" or self._calls()[-1].argv[1] == "serve")
        return self._calls()

    def _calls(self):
        return [Process(*json.loads(line)) for line in (self._home / "calls").read_text().split("\n")[:-1]]

    def _run(self, command):
        env = {"HOME": str(self._home), "PATH": "/usr/bin:/bin", "RAY_HEAD_IP": "192.0.2.1", "OMP_NUM_THREADS": "1"}
        subprocess.run(["bash", "-c", f"({command})"], env=env, capture_output=True, text=True, check=True, timeout=60)
