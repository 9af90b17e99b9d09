"""`tokenyard chat`. Answers go to standard output and all else to standard error, so a pipe gets only the answers."""

import asyncio
import contextlib
import re
import select
import sys
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console
from rich.text import Text

from ...protocol.errors import SetupError
from .images import Part, image_part, typed_path
from .remote import ChatRequest, Message, Server, Timings
from .terminal import lines, one_line

_PASTE_GAP_S = 0.05  # a line that follows another this soon was not typed
_ENDINGS = {"length": "cut off at the length limit", "content_filter": "cut off by the content filter"}


def talk(server: Server, opening: ChatRequest, image_paths: list[Path]) -> None:
    """Chats in a terminal, or answers one piped message. `opening` has the settings and any system message."""
    images = list(map(image_part, image_paths))
    opening = replace(opening, model=opening.model or asyncio.run(server.chat_model()).id)
    if sys.stdin.isatty():
        return _Conversation(server, opening, images).run()
    if not ((text := _trim(sys.stdin.buffer.read().decode("utf-8-sig", errors="replace"))) or images):
        raise SetupError("The input is empty. Pipe in a message, or run this in a terminal.")
    answer = _Answer()
    answer.receive(server, _with(opening, _question(text, images)))
    if answer.ending:
        _print_stderr(f"The answer was {answer.ending}.")
    return None


class _Conversation:
    """A chat in a terminal."""

    def __init__(self, server: Server, opening: ChatRequest, images: list[Part]) -> None:
        self._server = server
        self._opening = opening.messages
        self._history = opening
        self._images = images  # for the next message

    def run(self) -> None:
        import readline  # with which `input` has editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")
        _print_stderr(
            f"Talking to {one_line(str(self._history.model))}. Ctrl-C stops an answer, and Ctrl-D leaves. "
            "Commands: /new, /image FILE, /model NAME."
        )
        while (message := _read_message()) is not None:
            try:
                self._handle(message)
            except SetupError as error:
                _print_stderr(f"Error: {error}", "red")

    def _handle(self, message: str) -> None:
        match message.strip().split(maxsplit=1) if "\n" not in message else [message]:
            case []:
                pass
            case ["/new"]:
                self._history, self._images = replace(self._history, messages=self._opening), []
                _print_stderr("This is a new conversation.")
            case ["/image"]:
                raise SetupError("Give the image's file, as in: /image photo.jpg")
            case ["/image", path]:
                self._images.append(image_part(typed_path(path)))
                _print_stderr("It will go with your next message.")
            case ["/model"]:
                models = asyncio.run(self._server.models_and_adapters())
                _print_stderr(one_line(", ".join(model.id for model in models if model.can_chat)))
            case ["/model", name]:
                self._history = replace(self._history, model=asyncio.run(self._server.chat_model(name)).id)
                _print_stderr(f"Talking to {one_line(str(self._history.model))}.")
            case _:
                question, self._images = _question(message, self._images), []
                self._history = _take_turn(self._server, self._history, question)


def _question(text: str, images: list[Part]) -> Message:
    return Message("user", [*images, {"type": "text", "text": text}] if images else text)


def _read_message() -> str | None:
    """Reads a typed line, or all the lines of a paste. Returns None if the user leaves.

    A bracketed paste comes from `input` whole. But a paste has no brackets if it was made during an answer, or if
    Python was built with libedit, and then it shows only as lines that arrive together.
    """
    try:
        typed = [input("\n> ")]
        while select.select([sys.stdin], [], [], _PASTE_GAP_S)[0]:
            typed.append(input())
    except (EOFError, KeyboardInterrupt):
        print()
        return None
    return _trim("\n".join(typed))


def _trim(message: str) -> str:
    """Drops the blank lines at both ends, and keeps the first line's indentation, which code depends on."""
    return re.sub(r"\A\s*\n", "", message.rstrip())


def _take_turn(server: Server, history: ChatRequest, message: Message) -> ChatRequest:
    """Sends one message, prints the answer, and returns the new history. An unanswered message is left out of it."""
    asked, answer = _with(history, message), _Answer()
    try:
        answer.receive(server, asked)
        figures = _figures(answer.timings) if answer.timings else None
        _print_stderr(", ".join(filter(None, [figures, answer.ending])))
    except KeyboardInterrupt:
        _print_stderr("Stopped.")
    except SetupError as error:
        _print_stderr(f"Error: {error}", "red")
    return _with(asked, Message("assistant", answer.text)) if answer.text else history


class _Answer:
    """Prints an answer as it comes, and keeps what has come if it is interrupted."""

    def __init__(self) -> None:
        self.text = ""
        self.ending: str | None = None  # why the answer was cut off, if it was
        self.timings: Timings | None = None
        self._is_reasoning = False

    def receive(self, server: Server, request: ChatRequest) -> None:
        try:
            asyncio.run(self._follow(server, request))
        finally:
            self._end_reasoning()
            if self.text and not self.text.endswith("\n"):
                print(flush=True)

    async def _follow(self, server: Server, request: ChatRequest) -> None:
        async with contextlib.aclosing(server.chat(request)) as chunks:
            async for chunk in chunks:
                self.timings = chunk.timings
                for choice in chunk.choices:
                    self.ending = _ENDINGS.get(choice.finish_reason or "")
                    if reasoning := choice.delta.reasoning_content:
                        self._is_reasoning = True
                        _print_stderr(lines(reasoning), end="")
                    if content := choice.delta.content:
                        self._end_reasoning()
                        self.text += content
                        print(lines(content), end="", flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            _print_stderr("\n")


def _with(request: ChatRequest, message: Message) -> ChatRequest:
    return replace(request, messages=[*request.messages, message])


def _figures(timings: Timings) -> str:
    return (
        f"{timings.predicted_n} tokens, {timings.predicted_per_second:.1f} tokens/s, first after "
        f"{timings.prompt_ms:.0f} ms, {timings.cache_n} of {timings.cache_n + timings.prompt_n} prompt tokens cached"
    )


def _print_stderr(text: str, style: str = "dim", end: str = "\n") -> None:
    Console(stderr=True, soft_wrap=True).print(Text(text, style), end=end)
