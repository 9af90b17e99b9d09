"""Several hosts on one machine. Each has its own network, processes, name and scratch folders, and no route out."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.tools import require
from tests.waiting import wait_until

SWITCH = "192.0.2.1"
_NAMESPACES = ["--net", "--mount", "--pid", "--uts"]


class Unavailable(Exception):
    pass


def _hold(command):
    """Keeps the namespaces that `command` makes until its input is closed, which this process's death also does.

    The shell stays, to reap orphans as a host's first process must.
    """
    holder = subprocess.Popen(
        [*command, "sh", "-c", "echo; cat; :"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    if not holder.stdout.readline():
        raise Unavailable(holder.stderr.read().decode().strip())
    return holder


def _entering(pid, *namespaces):
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", *namespaces]


def _shell(prefix, *lines):
    done = subprocess.run([*prefix, "sh", "-ec", "\n".join(lines)], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(done.stderr.strip())


class Program:
    def __init__(self, command, env, log_path):
        self._log_path = log_path
        self._output_path = log_path.with_suffix(".out")
        with log_path.open("w") as log, self._output_path.open("w") as output:
            self._entry = subprocess.Popen(command, env=env, stdout=output, stderr=log)

    @property
    def output(self):
        return self._output_path.read_text(errors="replace")

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def running(self):
        return self._entry.poll() is None

    def child(self, name):
        """The program's first descendant whose command ends with `name`."""
        family = psutil.Process(self._entry.pid).children(recursive=True)
        return next(process for process in family if process.cmdline()[-1:] == [name])

    def send_signal(self, number):
        [inside] = wait_until(psutil.Process(self._entry.pid).children)
        inside.send_signal(number)

    def finish(self, timeout_s=300):
        """Waits for the program to end, and returns its status and its standard output."""
        return self._entry.wait(timeout_s), self.output


class Host:
    def __init__(self, network, name, address):
        self.name, self.address, self._network = name, address, network
        self._holder = _hold([*network.inside, "unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"])
        self._link = f"link{address.rpartition('.')[2]}"
        [first] = psutil.Process(self._holder.pid).children()
        self._inside = _entering(first.pid, *_NAMESPACES)
        _shell(
            network.inside,
            f"ip link add {self._link} type veth peer name eth0 netns {first.pid}",
            f"ip link set {self._link} master switch up",
        )
        _shell(
            self._inside,
            f"hostname {name}",
            f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up",
            f"mount --bind {network.folder}/hosts /etc/hosts",
            f"mount -t tmpfs none {network.folder}/tmp; mount -t tmpfs none /dev/shm",
        )

    def run(self, argv, env=None):
        scratch = str(self._network.folder / "tmp")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        state = str(self._network.folder / f"state-{self.name}")  # it outlasts the host, like a volume
        own = {"PATH": path, "TMPDIR": scratch, "RAY_TMPDIR": scratch, "XDG_STATE_HOME": state}
        env = os.environ | own | (env or {})
        log_path = self._network.folder / f"{len(self._network.programs):02}-{self.name}-{argv[1]}.log"
        self._network.programs.append(program := Program([*self._inside, *map(str, argv)], env, log_path))
        return program

    def cut_off(self):
        """Takes the host off the network without a word to its peers, as if its cable were pulled."""
        _shell(self._network.inside, f"ip link set {self._link} nomaster")

    def destroy(self):
        self._holder.stdin.close()
        self._holder.wait(60)


class Network:
    """A private network of hosts. Raises `Unavailable` where the kernel or the tools do not allow it."""

    def __init__(self, stack):
        self._stack = stack
        # Not under TMPDIR, which may be too long a path for Ray's sockets.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-", dir="/tmp")))
        self.programs = []
        self._hosts = 0
        self._addresses = {}
        (self.folder / "tmp").mkdir()
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n")
        holder = stack.enter_context(_hold(["unshare", "--user", "--map-root-user", "--net"]))
        self.inside = _entering(holder.pid, "--net")
        # Left to itself, a bridge takes its ports' lowest MAC address. A new host could then cut a forwarded stream.
        _shell(
            self.inside,
            "ip link add switch address 02:00:00:00:00:01 up type bridge",
            f"ip address add {SWITCH}/24 dev switch",
        )

    def add_host(self, name):
        """A host at a new address. It takes over the name from any earlier host, as a new pod or container does."""
        self._hosts += 1
        address = f"192.0.2.{self._hosts + 1}"
        self._addresses[name] = address
        lines = [f"{each} {known} tokenyard-{known}\n" for known, each in self._addresses.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        host = Host(self, name, address)
        self._stack.callback(host.destroy)
        return host

    def forward(self, host, port):
        """A port on the test's own loopback that leads to one inside."""
        with socket.create_server(("127.0.0.1", 0)) as listening:
            self._stack.enter_context(_relay(self.inside, listening, host.address, port))
            return listening.getsockname()[1]

    def print_logs(self):
        for path in sorted(self.folder.glob("*.log")):
            print(f"---- {path.name}\n{path.read_text(errors='replace')[-6000:]}")


@contextlib.contextmanager
def network():
    """A `Network` for one test, which is skipped where namespaces are unavailable."""
    for program in ("ip", "unshare", "nsenter"):
        require(program)
    with contextlib.ExitStack() as stack:
        try:
            made = Network(stack)
            made.add_host("trial").destroy()
        except Unavailable as refusal:
            pytest.skip(f"this user may not make network namespaces: {refusal}")
        try:
            yield made
        finally:
            made.print_logs()


_LISTEN = """
import socket, sys
listening = socket.create_server(("127.0.0.1", int(sys.argv[2])))
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listening.fileno()])
"""


@contextlib.contextmanager
def loopback_only(port):
    """Yields the prefix of a command that runs with no network but a loopback, whose `port` leads to the test's own.

    Whatever such a command leaves running ends with the context.
    """
    ip, _, _ = map(require, ("ip", "unshare", "nsenter"))
    try:
        holder = _hold(["unshare", "--user", "--map-root-user", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"])
    except Unavailable as refusal:
        pytest.skip(f"this user may not make network namespaces: {refusal}")
    near, far = socket.socketpair()
    with holder, near, far:
        [first] = psutil.Process(holder.pid).children()
        inside = _entering(first.pid, *_NAMESPACES)
        _shell(inside, f"{ip} link set lo up")
        subprocess.run(
            [*inside, sys.executable, "-c", _LISTEN, str(far.fileno()), str(port)], pass_fds=[far.fileno()], check=True
        )
        _, [descriptor], _, _ = socket.recv_fds(near, 1, 1)
        with socket.socket(fileno=descriptor) as listening:
            relay = _relay([], listening, "127.0.0.1", port)
        with relay:
            yield inside


def _relay(prefix, listening, address, port):
    """Starts a process that passes the connections to `listening` on to an address on the network of `prefix`."""
    command = [sys.executable, Path(__file__).with_name("relay.py"), listening.fileno(), address, port]
    return subprocess.Popen([*prefix, *map(str, command)], stdin=subprocess.PIPE, pass_fds=[listening.fileno()])
