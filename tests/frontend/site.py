"""A frontend, the real router and scripted workers, on loopback sockets. Their loop runs beside the test's thread."""

import asyncio
import contextlib
import json
import socket
import uuid
from http.client import HTTPConnection
from typing import NamedTuple

import openai
from anyio.from_thread import start_blocking_portal
from msgspec.structs import replace

from tests.frontend.scripted import ScriptedWorker
from tests.waiting import wait_until
from tokenyard.frontend.api.service import Service
from tokenyard.frontend.fleet.client import FleetClient
from tokenyard.frontend.server import HttpServer
from tokenyard.protocol.adapter import LoraSupport
from tokenyard.protocol.adapter_list import AdapterList, ServedAdapter
from tokenyard.protocol.generation import ToWorker
from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.routing import Hello, Occupancy, Resync, WorkerInfo
from tokenyard.protocol.sockets.dialer import Dialer
from tokenyard.protocol.sockets.listener import Listener
from tokenyard.router.server import RouterServer

MODEL = "smol"
CARD = ModelCard("weights", block_size=16, vocab_size=49_152, max_model_len=512, max_num_seqs=64)
ADAPTING = replace(CARD, lora=LoraSupport(slots=2, max_rank=16))
STEP_S = 0.001


def listen(port=0):
    return socket.create_server(("127.0.0.1", port))


class SocketWorker(ScriptedWorker):
    """A scripted worker that listens on a socket and reports to the router."""

    def __init__(self, name, router_address, card, model=MODEL, **info):
        super().__init__(lambda message: self._listener.send(self._frontend, message), card.identity)
        self._frontend = None
        self._listener = Listener(listen(), ToWorker, self._on_message)
        self._router = Dialer(router_address, Resync, lambda _: None)
        self._tasks = [asyncio.create_task(self._run_engine()), asyncio.create_task(self._report_to_router())]
        usual = WorkerInfo(name, model, self._listener.address, "localhost", 1, card=card)
        self.info = replace(usual, blocks_address=f"blocks-of-{name}", **info)

    def close(self):
        for task in self._tasks:
            task.cancel()
        self._listener.close()
        self._router.close()

    def _on_message(self, peer, message):
        self._frontend = peer
        self.receive(message)

    async def _run_engine(self):
        while True:
            self.step()
            await asyncio.sleep(STEP_S)

    async def _report_to_router(self):
        while True:
            info = replace(self.info, state="draining" if self.draining else "ready")
            self._router.send(Hello(info, Occupancy(running=len(self.runs), blocks_total=1000), [], 0))
            await asyncio.sleep(10 * STEP_S)


class Reply(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Client:
    """Talks to a frontend, through the openai SDK or in plain HTTP."""

    def __init__(self, port):
        self.port = port
        plain = openai.DefaultHttpxClient(verify=False)  # there is no TLS, and loading the certificates is slow
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=30, http_client=plain
        )

    def complete(self, prompt="x", *, stream=False, **fields):
        """Asks for a completion. The fields are sent as given, whether or not the SDK knows them."""
        return self.openai.completions.create(model=MODEL, prompt=prompt, stream=stream, extra_body=fields)

    def chat(self, messages=({"role": "user", "content": "Hi"},), *, stream=False, **fields):
        return self.openai.chat.completions.create(model=MODEL, messages=messages, stream=stream, extra_body=fields)

    def send(self, method, path, body=None, headers=()):
        """Sends a request, and returns the open connection with nothing read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
        return connection

    def is_refused(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0

    def get(self, path, headers=()):
        return read(self.send("GET", path, headers=headers))

    def post(self, path, body=None, headers=()):
        return read(self.send("POST", path, body, headers))

    def metric(self, name):
        """The sum of the lines in /metrics that start with `name`."""
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"tokenyard_{name}"))


def read(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, dict(response.getheaders()), response.read().decode())


class Site(Client):
    """A running frontend and router, a client of that frontend, and the scripted workers that a test adds."""

    def __init__(self, models, portal, collector=None, **options):
        listening = listen()
        super().__init__(listening.getsockname()[1])
        self.tokenizer = models[0].tokenizer
        self.workers = []
        self._call = portal.call
        self.router = self._call(RouterServer, listen(), "always")
        self._fleet = self._call(FleetClient, self.router.address)
        self.service = Service(models, self._fleet, **options)
        self._server = HttpServer(self.service, collector)
        self.config = self._server.config
        self._serving = portal.start_task_soon(self._server.serve, [listening])

    def add_worker(self, card=CARD, script=None, pause_at=None, **info):
        def start():
            worker = SocketWorker(f"w{len(self.workers)}", self.router.address, card, **info)
            worker.script, worker.pause_at = script, pause_at
            return worker

        self.workers.append(worker := self._call(start))
        wait_until(lambda: worker.info.id in self._fleet.dispatcher.membership.handles)
        return worker

    def serve_adapters(self, unchecked=(), **ids):
        """Sends the router a list of the first model's adapters, as a supervisor does. `ids` are by name."""
        adapters = [ServedAdapter(name, MODEL, f"/adapters/{name}", each, rank=8) for name, each in ids.items()]
        listed = AdapterList(uuid.uuid4().hex, adapters, frozenset(unchecked))
        supervisor = self._call(Dialer, self.router.address, Resync, lambda _: None)
        self._call(supervisor.send, listed)
        wait_until(lambda: self._fleet.adapters == listed)
        self.kill(supervisor)

    def say(self, text, tokens_per_step=1):
        """Makes the first worker answer every request with `text`."""
        self.workers[0].script, self.workers[0].tokens_per_step = self.tokenizer.encode(text), tokens_per_step

    @property
    def prompt(self):
        """The text of the latest prompt that the first worker received."""
        return self.tokenizer.backend.decode(self.workers[0].requests[-1].prompt.tokens, skip_special_tokens=False)

    def fail(self, worker, fault=None):
        self._call(worker.fail, fault)

    def kill(self, process):
        self._call(process.close)

    def restart_router(self):
        port = int(self.router.address.rpartition(":")[2])
        self.router = self._call(RouterServer, listen(port), "always")

    def close(self):
        self.openai.close()
        self._server.should_exit = self._server.force_exit = True
        self._serving.result()
        for process in (*self.workers, self._fleet, self.router):
            self.kill(process)


@contextlib.contextmanager
def running_site(*models, **options):
    """Runs a `Site` for the models. The `options` are those of a `Service`."""
    with (
        start_blocking_portal(backend_options={"use_uvloop": True}) as portal,
        contextlib.closing(Site(models, portal, **options)) as site,
    ):
        yield site
