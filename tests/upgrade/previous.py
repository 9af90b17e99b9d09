"""Installs the previous release from git's history, into an environment of its own."""

import os
import shlex
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

from tests.e2e.fleet import TOKENYARD

ROOT = Path(__file__).parents[2]
COMMIT = "f403d0607a63eaf50db38fa96a3c69ec5ef14a95"


class Previous:
    """The previous release in `folder`, which is installed if the folder does not have it yet.

    `program` is its `tokenyard`. The `tokenyard` beside its `python`, which its tests start, leads to this checkout's.
    """

    def __init__(self, folder):
        self.checkout, self._environment = folder / "tokenyard", folder / "venv"
        self.program = self._environment / "previous/tokenyard"
        self._python = self._environment / "bin/python"
        if not self.program.exists():
            self._export()
            self._install()

    def python(self, *arguments, **how):
        """Runs the release's Python in its checkout."""
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run([self._python, *arguments], cwd=self.checkout, env=environment, text=True, **how)

    def _export(self):
        self.checkout.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=self.checkout, input=archive, check=True)

    def _install(self):
        """This environment's packages are visible, so pip installs only those that the release pins otherwise."""
        venv.create(self._environment, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": self._environment}))
        (packages / "current.pth").write_text("\n".join(site.getsitepackages()))
        self.python("-m", "pip", "install", "-q", "--constraint=constraints.txt", "--editable=.[dev]", check=True)

        installed = self._environment / "bin/tokenyard"
        own = installed.rename(installed.with_name("tokenyard-previous"))
        _write_launcher(installed, TOKENYARD, os.environ.get("PYTHONPATH", ""))
        _write_launcher(self.program, own, python_path="")


def _write_launcher(path, program, python_path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(python_path)} exec {shlex.quote(str(program))} "$@"\n')
    path.chmod(0o755)
