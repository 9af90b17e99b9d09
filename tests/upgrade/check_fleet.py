"""The steps of "Upgrading a running fleet" in docs/compatibility.md, from the previous release and back."""

import signal
import sys
from pathlib import Path

import openai

from tests.cluster.hosts import network
from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD, serving
from tests.e2e.test_components import get
from tests.waiting import wait_until

TOKENS = 500


def open_stream(url):
    """A stream that has begun. `tokens_in` reads the rest."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
    fields = {"max_tokens": TOKENS, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    stream = client.completions.create(model="chat", prompt="Hello", stream=True, **fields)
    next(stream)
    return stream


def tokens_in(stream):
    return list(stream)[-1].usage.completion_tokens


def write_config(folder, smollm2):
    path = folder / "fleet.toml"
    path.write_text(f"model = '{smollm2}'\nserved-model-name = 'chat'\nengine = 'simulated'\napi-key = 'key'")
    return path


def test_with_spare_machines_no_request_fails(previous, smollm2, tmp_path):
    flag = f"--config={write_config(tmp_path, smollm2)}"
    with serving(flag, program=[previous.program]) as old, serving(flag) as new:
        assert get(f"{new.url}/health")
        streams = [open_stream(old.url), open_stream(new.url)]
        old.process.terminate()
        assert list(map(tokens_in, streams)) == [TOKENS] * 2
        assert old.process.wait(60) == 0
        wait_until(lambda: not old.processes())
        assert tokens_in(open_stream(new.url)) == TOKENS


def test_in_place_on_two_hosts_and_back(previous, smollm2, tmp_path):
    settings = {"TOKENYARD_SECRET": "s" * 40}
    serve = ["serve", f"--config={write_config(tmp_path, smollm2)}", "--ray-address=auto", "--host=0.0.0.0"]
    with network() as net:
        head, other = net.add_host("head"), net.add_host("other")
        url = f"http://127.0.0.1:{net.forward(head, 8000)}"

        def start_ray(program):
            for host, flags in (head, ["--head", "--num-cpus=0"]), (other, [f"--address={head.address}:6379"]):
                assert host.run([program, "node", *flags], settings).finish()[0] == 0

        def serve_and_stop(program):
            server = head.run([program, *serve], settings)
            wait_until(lambda: "Serving" in server.output or not server.running, START_TIMEOUT_S, poll_s=0.2)
            stream = open_stream(url)
            server.send_signal(signal.SIGTERM)
            assert tokens_in(stream) == TOKENS
            assert server.finish()[0] == 0

        def stop_ray():
            for host in other, head:  # each has its own processes, so `ray stop` sees no others
                assert host.run([Path(sys.executable).with_name("ray"), "stop"], settings).finish()[0] == 0

        start_ray(previous.program)
        serve_and_stop(previous.program)

        too_soon = head.run([TOKENYARD, *serve], settings)
        assert too_soon.finish()[0] == 1
        assert "Install Tokenyard" in too_soon.log

        for program in TOKENYARD, previous.program:
            stop_ray()
            start_ray(program)
            serve_and_stop(program)
