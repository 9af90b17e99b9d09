"""Which server gets which key, and that no password is shown, for `bench`, its scripts and the console's commands."""

import base64
import shlex
import socket

import aiohttp
import pytest
from aiohttp import web
from typer.testing import CliRunner

from tests.bench.server_double import overloaded
from tests.bench.test_perplexity import answering
from tokenyard.bench import embeddings, overhead, perplexity
from tokenyard.deploy.cli import app
from tokenyard.protocol.errors import SetupError

MODES = ["--workload single", "--num-prompts 2"]
COMMANDS = ["bench {} --num-prompts 1", "status --url {}", "chat --url {}", "drain w0 --url {}"]
LOGIN = f"Basic {base64.b64encode(b'alice:hunter2/=@').decode()}"


@pytest.fixture(autouse=True)
def every_name_means_loopback(monkeypatch):
    async def resolve(self, host, port=0, family=0):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    monkeypatch.setattr(aiohttp.DefaultResolver, "resolve", resolve)


def elsewhere(server):
    return server.url.replace("127.0.0.1", "other.test")


def with_login(url):
    return url.replace("://", "://alice:hunter2%2F=@@")


def tokenyard(arguments, **variables):
    """Runs a command, and returns all that it prints."""
    result = CliRunner().invoke(app, shlex.split(arguments), input="Hi", env=variables)
    assert isinstance(result.exception, SetupError | SystemExit | None)
    return f"{result.output}{result.exception}"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_variables_key_goes_only_to_the_users_own_server(serve, command):
    local, named, other = serve(), serve(), serve()
    variables = {"TOKENYARD_API_KEY": "mine", "TOKENYARD_URL": f"{elsewhere(named)}/v1"}
    tokenyard(command.format(local.url), **variables)
    tokenyard(command.format(elsewhere(named)), **variables)
    shown = tokenyard(command.format(elsewhere(other)), **variables)
    assert (local.authorizations, named.authorizations) == ({"Bearer mine"}, {"Bearer mine"})
    assert other.authorizations == {None}
    assert f"TOKENYARD_API_KEY is not sent to {elsewhere(other)}" in shown


def test_the_admin_key_variable_is_held_back_too(serve):
    other = serve()
    assert "pass --admin-key" in tokenyard(f"drain w0 --url {elsewhere(other)}", TOKENYARD_ADMIN_KEY="root")
    assert other.authorizations == {None}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_key_on_the_command_line_goes_to_the_server_beside_it(serve, command):
    other = serve()
    tokenyard(f"{command.format(elsewhere(other))} --api-key theirs", TOKENYARD_API_KEY="mine")
    assert other.authorizations == {"Bearer theirs"}


@pytest.mark.parametrize("mode", MODES)
def test_each_url_gets_its_own_key(serve, mode):
    first, keyless, last = serve(), serve(), serve()
    keys = "--api-key one --api-key '' --api-key three"
    tokenyard(f"bench {first.url} {keyless.url} {elsewhere(last)} {keys} {mode}", TOKENYARD_API_KEY="mine")
    assert [each.authorizations for each in (first, keyless, last)] == [{"Bearer one"}, {None}, {"Bearer three"}]


def test_one_key_serves_several_urls_only_on_one_host(serve):
    first, second, other = serve(), serve(), serve()
    assert "one --api-key for each URL" in tokenyard(f"bench {first.url} {elsewhere(other)} --api-key mine")
    tokenyard(f"bench {first.url} {second.url} --api-key mine --num-prompts 1")
    assert [each.authorizations for each in (first, second, other)] == [{"Bearer mine"}, {"Bearer mine"}, set()]


def test_a_second_key_with_no_flag_is_not_taken_for_a_url(serve):
    shown = tokenyard(f"bench {serve().url} --api-key one hunter2")
    assert "Repeat --api-key" in shown and "hunter2" not in shown


@pytest.mark.parametrize("command", ["bench {} --num-prompts 1", "chat --url {}"])
@pytest.mark.parametrize("credentials", ["key", "login"])
def test_a_redirect_to_another_server_carries_no_credentials(serve, command, credentials):
    async def redirect(request, body):
        raise web.HTTPTemporaryRedirect(other.url + request.path)

    first, other = serve(redirect, redirect), serve()
    tokenyard(command.format(with_login(first.url) if credentials == "login" else f"{first.url} --api-key mine"))
    assert (None in first.authorizations, other.authorizations) == (False, {None})


@pytest.mark.parametrize("mode", MODES)
def test_a_password_logs_in_and_is_in_no_table_or_file(serve, tmp_path, mode):
    server, files = serve(overloaded), f"--result-filename {tmp_path}/out.json --report {tmp_path}/out.html"
    shown = tokenyard(f"bench {with_login(server.url)} {mode} {files}", TOKENYARD_API_KEY="mine")
    assert server.authorizations == {LOGIN}
    for text in (shown, (tmp_path / "out.json").read_text(), (tmp_path / "out.html").read_text()):
        assert server.url in text and "hunter2" not in text


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "form",
    [
        "http://alice:hunter2@{}",
        "http://hunter2@{}",
        "http://alice:hunter2@{} --api-key key",
        "http://alice:hunter2/x@{}",
        "http://alice:hunter2#x@{}",
        "http://alice:[hunter2@{}",
        "ftp://alice:hunter2@{}",
        "alice:hunter2@{}",
        "http://{}?key=hunter2",
    ],
)
def test_an_error_names_the_server_and_not_the_password(serve, command, form):
    address = serve(api_key="other").url.removeprefix("http://")
    shown = tokenyard(command.format(form.format(address)))
    assert address in shown and "hunter2" not in shown


@pytest.mark.parametrize("mode", MODES)
def test_a_key_that_the_server_quotes_is_not_stored(serve, mode):
    async def quote_the_key(request, body):
        return web.json_response({"error": f"No quota left for {request.headers['Authorization']}"}, status=429)

    shown = tokenyard(f"bench {serve(quote_the_key).url} {mode} --api-key sk-hunter2 --json")
    assert "No quota left for Bearer [hidden]" in shown and "hunter2" not in shown


@pytest.mark.parametrize(
    "script", [lambda url: embeddings.main(url, "model"), lambda url: overhead.main([f"{url}=1"]), perplexity.main]
)
def test_the_scripts_log_in_and_show_no_password(serve, script):
    server = serve(api_key="other")
    url = with_login(server.url)
    with pytest.raises(SetupError, match=server.url) as error:
        script([url] if script is perplexity.main else url)
    assert server.authorizations == {LOGIN}
    assert "hunter2" not in str(error.value)


def test_perplexity_has_a_key_for_each_url(serve):
    ours, theirs = (serve(warm_up=answering([None, -1])) for _ in range(2))
    perplexity.main([ours.url, elsewhere(theirs)], api_key=["mine", ""])
    assert (ours.authorizations, theirs.authorizations) == ({"Bearer mine"}, {None})
