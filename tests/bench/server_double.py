"""An OpenAI-compatible server with scripted answers, on loopback and on a thread of its own."""

import asyncio
import json
import socket
import threading

from aiohttp import web

DONE = b"data: [DONE]\n\n"
PING = b":\n\n"


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def text(piece="a", finish_reason=None, **fields):
    return event(choices=[{"index": 0, "text": piece, "finish_reason": finish_reason}], **fields)


def usage(tokens, cached_tokens=0):
    return {"completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached_tokens}}


def openai_events(tokens, cached_tokens=0, **fields):
    last = text("a", "length", **fields)
    return [*[text(**fields)] * (tokens - 1), last, event(choices=[], usage=usage(tokens, cached_tokens)), DONE]


def llama_cpp_events(tokens, cached_tokens=0):
    return [PING, *[text()] * tokens, text("", "length", usage=usage(tokens, cached_tokens)), DONE]


def chat_events(words, finish_reason="length"):
    """The events of a chat's answer. The first is a delta with no text, as real servers send."""
    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in words)]
    ending = event(choices=[{"delta": {}, "finish_reason": finish_reason}], usage=usage(len(words)))
    return [*(event(choices=[{"delta": delta}]) for delta in deltas), ending, DONE]


def streaming(events_for):
    """An answer that writes `events_for(max_tokens)`."""

    async def answer(request, body):
        return web.Response(body=b"".join(events_for(body["max_tokens"])), content_type="text/event-stream")

    return answer


healthy = streaming(openai_events)


async def overloaded(request, body):
    return web.json_response({"error": {"message": "Too busy"}}, status=503)


async def dying(request, body):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(text())
    request.transport.close()
    return response


async def silent(request, body):
    await asyncio.Event().wait()


class ServerDouble:
    """Answers its first completion, the warm-up, with `warm_up`, and the later ones with `answer`.

    It has a /fleet once `fleet` has been set.
    """

    def __init__(self, answer=healthy, warm_up=healthy, models=({"id": "first"}, {"id": "second"}), api_key=None):
        self.bodies = []
        self.authorizations = set()  # with None for a request that had none
        self.fleet = None
        self._answer, self._warm_up, self._models, self._api_key = answer, warm_up, models, api_key
        listening = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve(listening)])
        self._thread.start()

    @property
    def prompts(self):
        """The prompts that the server has received, without the warm-up's."""
        return [tuple(body["prompt"]) for body in self.bodies[1:]]

    def close(self):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self, listening):
        app = web.Application(middlewares=[self._authorize])
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/fleet", self._show_fleet)
        if self._models is not None:
            app.router.add_get("/v1/models", self._list_models)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listening).start()
        await self._closing.wait()
        await runner.cleanup()

    @web.middleware
    async def _authorize(self, request, handler):
        self.authorizations.add(request.headers.get("Authorization"))
        if self._api_key and request.headers.get("Authorization") != f"Bearer {self._api_key}":
            return web.json_response({"error": {"message": "Invalid API key"}}, status=401)
        return await handler(request)

    async def _list_models(self, request):
        return web.json_response({"object": "list", "data": self._models})

    async def _show_fleet(self, request):
        return web.json_response(self.fleet) if self.fleet else web.Response(status=404)

    async def _complete(self, request):
        self.bodies.append(body := await request.json())
        assert ("messages" in body) == ("/chat/" in request.path)
        return await (self._answer if len(self.bodies) > 1 else self._warm_up)(request, body)
