"""Reads deploy/compose.yaml as Docker would."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.deploy.chart import Process
from tests.tools import require

DEPLOY = Path(__file__).parents[2] / "deploy"
SETTINGS = {"TOKENYARD_SECRET": "s" * 32, "TOKENYARD_API_KEY": "first-key"}


def compose_config(profile, settings, folder, files=("compose.yaml",)):
    """The resolved compose file. It uses a copy in `folder` with `settings` as its .env, never the checkout's."""
    copies = [f"--file={shutil.copy(DEPLOY / name, folder)}" for name in files]
    (folder / ".env").write_text("".join(f"{name}='{value}'\n" for name, value in settings.items()))
    command = [require("docker-compose"), *copies, "--profile", profile, "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True)


def services(profile, folder, **settings):
    config = compose_config(profile, SETTINGS | settings, folder)
    assert (config.returncode, config.stderr) == (0, "")
    return json.loads(config.stdout)["services"]


def processes_of(services):
    """What each container of Tokenyard's image runs."""
    return {
        name: Process(
            [*(service.get("entrypoint") or ["tokenyard"]), *service["command"]],
            {variable: value for variable, value in service["environment"].items() if value is not None},
        )
        for name, service in services.items()
        if "build" in service
    }
