"""Reads the content of an answer and the tool calls in it, in any of the formats.

From a format's trigger on, text is held back until a name and the start of the arguments have followed. If they do, it
is a call, whose arguments are streamed as they come. If they do not, or the call is only quoted, it is content.
"""

import copy
import json
import re

from ...core.tools import NAME, Toolset
from .cursor import SPACES, Cursor, Scan, Sink, words
from .formats import Parameters, ToolCallFormat, ToolCallFormats
from .output import Output
from .quotes import CallFinder
from .values import NOT_STRING, Signature, ValueWriter, decode

_KEY = re.compile(r'[^<>"\n]*')
_NUMBERED = re.compile(r"^functions\.|:\d+$")
_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("type", "id")
_ENVELOPE_KEYS = ("name", *_LABEL_KEYS, *_ARGUMENT_KEYS)


class CallReader:
    """Reads from a cursor what follows the reasoning, and writes the content and the calls to an `Output`."""

    def __init__(self, cursor: Cursor, output: Output, call_formats: ToolCallFormats, tools: Toolset) -> None:
        self._cursor = cursor
        self._output = output
        self._call_formats = call_formats
        self._parallel = tools.parallel
        self._forced = tools.forced
        self._schemas = {tool.name: tool.parameters for tool in tools.offered}

    def read(self) -> Scan[None]:
        """Reads to the end of the text or, if calls may not be parallel, of the first call."""
        every = [call_format.trigger for call_format in self._call_formats if call_format.trigger]
        # If one trigger starts with another, only the shorter is searched for, or chunking would decide which is found.
        triggers = tuple({min(filter(each.startswith, every), key=len): None for each in every})
        cursor, output = self._cursor, self._output
        finder = CallFinder(cursor, triggers, self._skip)
        trigger: str | None = ""
        while trigger is not None:
            calls = output.calls
            yield from self._attempt(trigger)
            if output.calls > calls:
                if not self._parallel:
                    return
                finder.passed_call()
            trigger = yield from (cursor.until(triggers, output.text) if self._forced else finder.advance(output.text))

    def _skip(self, trigger: str) -> Scan[None]:
        """Consumes the call that comes next, without emitting it. If it is incomplete, consumes only its trigger.

        The call is tried on a cursor of its own that ends where the next call begins, so that a fragment of a call
        cannot swallow a later one, and the time stays linear.
        """
        cursor, mark = self._cursor, self._cursor.mark()
        ends = tuple(
            call_format.first_line for call_format in self._call_formats if call_format.first_line.startswith(trigger)
        )
        trial = copy.copy(self)
        trial._cursor, trial._output, trial._parallel = Cursor(), Output(0, lambda *_: ""), True
        trial._cursor.feed(cursor.take(len(trigger)))
        for _ in trial._attempt(trigger):
            trial._cursor.feed(piece := (yield from cursor.piece(ends)))
            trial._cursor.ended = not piece
        cursor.rewind(mark)
        cursor.take(trial._cursor.offset if trial._output.called else len(trigger))

    def _attempt(self, trigger: str) -> Scan[None]:
        """Tries to read calls in each variant of the format.

        Text that no variant takes for a call is emitted as content and not scanned again, which keeps the time linear.
        """
        cursor, mark, furthest = self._cursor, self._cursor.mark(), len(trigger)
        for call_format in (
            call_format for call_format in self._call_formats if bool(call_format.trigger) == bool(trigger)
        ):
            if (yield from cursor.accept(call_format.opening)) and (yield from self._call(call_format)):
                yield from self._further_calls(call_format)
                return
            furthest = max(furthest, cursor.rewind(mark))
        self._output.text(cursor.take(furthest))

    def _further_calls(self, call_format: ToolCallFormat) -> Scan[None]:
        """Reads the calls after the first, and then the format's `closing`."""
        cursor = self._cursor
        while self._parallel and call_format.separator is not None:
            mark = cursor.mark()
            if not ((yield from cursor.accept(call_format.separator)) and (yield from self._call(call_format))):
                cursor.rewind(mark)
                yield from cursor.skip(call_format.closing)
                return

    def _call(self, call_format: ToolCallFormat) -> Scan[bool]:
        """Reads one call, and returns whether there was one."""
        body = self._envelope if call_format.envelope else self._name_and_arguments
        if not ((yield from self._cursor.accept(call_format.start)) and (yield from body(call_format))):
            return False
        yield from self._cursor.skip(call_format.end)
        self._output.close_call()
        return True

    def _name_and_arguments(self, call_format: ToolCallFormat) -> Scan[bool]:
        """Reads the body of a call whose name is bare text, and returns whether it was one."""
        cursor, form = self._cursor, call_format.parameters
        yield from cursor.run(SPACES)
        name = yield from cursor.run(NAME)
        name = _NUMBERED.sub("", name) if call_format.numbered else name
        if call_format.id_marker and (yield from cursor.accept(call_format.id_marker)):
            yield from cursor.run(NAME)
        if not (name and (yield from cursor.accept(call_format.middle))):
            return False
        if (yield from self._object_follows()):
            yield from self._stream_call(name)
        elif form and (yield from cursor.sees(form.start, words(call_format.end)[0])):
            self._output.open_call(name)
            yield from self._parameters(call_format, form, Signature(self._schemas.get(name, {})))
        else:
            return False
        return True

    def _envelope(self, call_format: ToolCallFormat) -> Scan[bool]:
        """Reads the body of a call that is one JSON object, and returns whether it was one.

        The members may come in any order. Arguments that come before the name are held until the name arrives.
        """
        cursor = self._cursor
        members: dict[str, str] = {}
        more = yield from cursor.accept("{")
        while more and (yield from cursor.sees('"')):
            key = decode((yield from self._json()))
            if key not in _ENVELOPE_KEYS or not (yield from cursor.accept(":")):
                return False
            key = "arguments" if key in _ARGUMENT_KEYS else str(key)
            name = self._name(members, call_format) if key == "arguments" else None
            if name and (yield from self._object_follows()):
                yield from self._stream_call(name)
                yield from self._late_members()
                return True
            members[key] = yield from self._json()
            more = yield from cursor.accept(",")
        return bool(members) and (yield from cursor.accept("}")) and self._whole_call(members, call_format)

    def _late_members(self) -> Scan[None]:
        """Reads the members that follow the streamed arguments. All but `type` and `id` are emitted as content."""
        cursor, mark = self._cursor, self._cursor.mark()
        while (yield from cursor.accept(",")) and (yield from cursor.sees('"')):
            key = decode((yield from self._json()))
            if not (yield from cursor.accept(":")):
                break
            yield from self._json()
            if key not in _LABEL_KEYS:
                self._output.text(cursor.take(cursor.rewind(mark)))
            mark = cursor.mark()
        cursor.rewind(mark)
        if not (yield from cursor.accept("}")):
            yield from cursor.accept(", }")

    def _name(self, members: dict[str, str], call_format: ToolCallFormat) -> str | None:
        """The tool's name among an object's members, or None.

        In a format with no trigger it must be an offered tool's, since only that tells a call from an answer in JSON.
        """
        name = decode(members.get("name", ""))
        return name if isinstance(name, str) and (call_format.trigger or name in self._schemas) else None

    def _whole_call(self, members: dict[str, str], call_format: ToolCallFormat) -> bool:
        """Emits a call whose members were all buffered, and returns whether they made a valid call."""
        arguments = members.get("arguments", "{}" if call_format.trigger else "")
        if isinstance(encoded_twice := decode(arguments), str):
            arguments = encoded_twice
        if not (name := self._name(members, call_format)) or not isinstance(decode(arguments), dict):
            return False
        self._output.open_call(name)
        self._output.arguments(arguments)
        return True

    def _object_follows(self) -> Scan[bool]:
        return self._cursor.sees('{ "', "{ }")

    def _stream_call(self, name: str) -> Scan[None]:
        self._output.open_call(name)
        yield from self._cursor.run(SPACES)
        yield from self._cursor.json(self._output.arguments)

    def _json(self) -> Scan[str]:
        pieces: list[str] = []
        yield from self._cursor.run(SPACES)
        yield from self._cursor.json(pieces.append)
        return "".join(pieces)

    def _parameters(self, call_format: ToolCallFormat, form: Parameters, signature: Signature) -> Scan[None]:
        """Streams tagged parameters as a JSON object, which is closed only if the call is."""
        cursor, write, comma = self._cursor, self._output.arguments, ""
        unseen = set(signature.declared)
        write("{")
        while (yield from cursor.accept(form.start)):
            key = yield from cursor.run(_KEY)
            if form.json_middle and (yield from cursor.accept(form.json_middle)):
                types = NOT_STRING
            elif (yield from cursor.accept(form.middle)):
                types = {"string"} if form.json_middle else signature.types(key)
            else:
                return
            write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            comma = ", "
            unseen.discard(key)
            value = ValueWriter(types, write)
            value.close(whole=(yield from self._value(call_format, form, unseen, value.push)))
        if (yield from cursor.sees(*words(call_format.end))):
            write("}")

    def _value(self, call_format: ToolCallFormat, form: Parameters, unseen: set[str], sink: Sink) -> Scan[bool]:
        """Passes a raw parameter value to `sink`, and returns whether it was complete.

        Nothing in a value is escaped, so its closing tag counts only if another parameter or the call's end follows.
        """
        cursor, ends = self._cursor, words(call_format.end)
        tags = form.end, form.end.strip()
        hints = ("\n" + form.start, "\n" + ends[0], ends[0]) if call_format.may_omit_end_tag else ()
        if form.middle.endswith("\n"):
            yield from cursor.literal("\n")
        while marker := (yield from cursor.until((*tags, *hints), sink)):
            if marker in hints and (
                (yield from cursor.sees(call_format.end)) or (yield from self._opens(form, unseen))
            ):
                return True
            cursor.take(len(marker))
            if marker in tags and (
                (yield from cursor.sees(form.start, *ends)) or cursor.ends_within(form.start, *ends)
            ):
                return True
            sink(marker)
        return False

    def _opens(self, form: Parameters, keys: set[str]) -> Scan[bool]:
        """Whether a parameter with one of the keys comes next."""
        cursor, mark = self._cursor, self._cursor.mark()
        named = (yield from cursor.accept(form.start)) and (yield from cursor.run(_KEY)) in keys
        opens = named and (yield from cursor.accept(form.middle))
        cursor.rewind(mark)
        return opens
