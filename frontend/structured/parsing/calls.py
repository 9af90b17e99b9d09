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
from .literals import Notation, arguments_follow, read_arguments
from .output import Output
from .quotes import CallFinder
from .values import NOT_STRING, Signature, ValueWriter, decode

_KEY = re.compile(r'[^<>"\n]*')
_PYTHON_NAME = re.compile(NAME.pattern.replace("[^", "[^(", 1))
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
        self.parallel = tools.parallel
        self._forced = tools.forced
        self._schemas = {tool.name: tool.parameters for tool in tools.offered}
        every = [call_format.trigger for call_format in call_formats if call_format.trigger]
        # If one trigger starts with another, only the shorter is searched for, or chunking would decide which is found.
        self.triggers = tuple({min(filter(each.startswith, every), key=len): None for each in every})

    def read(self) -> Scan[None]:
        """Reads to the end of the text or, if calls may not be parallel, of the first call."""
        cursor, output, triggers = self._cursor, self._output, self.triggers
        finder = CallFinder(cursor, triggers, self._skip)
        trigger: str | None = ""
        while trigger is not None:
            calls = output.calls
            yield from self._attempt(trigger)
            if output.calls > calls:
                if not self.parallel:
                    return
                finder.passed_call()
            trigger = yield from (cursor.until(triggers, output.text) if self._forced else finder.advance(output.text))

    def only_calls_follow(self, before: str) -> Scan[bool]:
        """Whether the rest of the text, from the trigger that is next, is whole calls with no `before` in them.

        It consumes the calls that it has tried, without emitting them.
        """
        cursor = self._cursor
        while True:
            mark = cursor.mark()
            yield from cursor.run(SPACES)
            for trigger in self.triggers:
                if (yield from cursor.sees(trigger)):
                    break
            else:
                ended = not (yield from cursor.peek())
                cursor.rewind(mark)
                return ended
            if not (yield from self._skip(trigger, before)):
                return False

    def offers(self, name: str) -> bool:
        """Whether a name that the model wrote means one of the tools on offer."""
        return self._resolve(name) in self._schemas

    def json_call(self, name: str) -> Scan[bool]:
        """Reads a JSON object as the arguments of a call of `name`, and returns whether one came next."""
        if follows := (yield from self._object_follows()):
            yield from self._stream_call(self._resolve(name))
            self._output.close_call()
        return follows

    def _resolve(self, name: str) -> str:
        """The tool that a name means. Models leave out a namespace, so `tide` means `sea.tide` if nothing else fits."""
        if name in self._schemas:
            return name
        qualified = [each for each in self._schemas if each.endswith(f".{name}")]
        return qualified[0] if len(qualified) == 1 else name

    def _skip(self, trigger: str, *limits: str) -> Scan[bool]:
        """Consumes the call that comes next, without emitting it. Of an incomplete one, consumes only the trigger.

        Returns whether the call was complete. It is tried on a cursor of its own that ends where the next call or one
        of the `limits` begins, so that a fragment of a call cannot swallow a later one, and the time stays linear.
        """
        cursor, mark = self._cursor, self._cursor.mark()
        ends = limits + tuple(
            call_format.first_line for call_format in self._call_formats if call_format.first_line.startswith(trigger)
        )
        trial = copy.copy(self)
        trial._cursor, trial._output, trial.parallel = Cursor(), Output(0, lambda *_: ""), True
        trial._cursor.feed(cursor.take(len(trigger)))
        for _ in trial._attempt(trigger):
            trial._cursor.feed(piece := (yield from cursor.piece(ends)))
            trial._cursor.ended = not piece
        cursor.rewind(mark)
        cursor.take(trial._cursor.offset if trial._output.called else len(trigger))
        return trial._output.called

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
        """Reads the calls after the first, and then the format's `closing`.

        Models leave out the separator, repeat the format's `opening` after it, or write it after the last call.
        """
        cursor = self._cursor
        while self.parallel and call_format.separator is not None:
            mark = cursor.mark()
            if (yield from cursor.accept(call_format.separator)) and call_format.envelope:
                yield from cursor.accept(call_format.opening)
            if not (yield from self._call(call_format)):
                cursor.rewind(mark)
                if (yield from cursor.accept(call_format.separator)) and not (yield from self._closes(call_format)):
                    cursor.rewind(mark)
                yield from cursor.skip(call_format.closing)
                return

    def _closes(self, call_format: ToolCallFormat) -> Scan[bool]:
        """Whether the format's `closing` or the end of the text comes next."""
        cursor, mark = self._cursor, self._cursor.mark()
        yield from cursor.run(SPACES)
        closes = not (yield from cursor.peek()) or (yield from cursor.sees(*words(call_format.closing)))
        cursor.rewind(mark)
        return closes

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
        name = yield from cursor.run(_PYTHON_NAME if call_format.notation else NAME)
        name = name and self._resolve(_NUMBERED.sub("", name) if call_format.numbered else name)
        if call_format.id_marker and (yield from cursor.accept(call_format.id_marker)):
            yield from cursor.run(NAME)
        if not (name and (yield from cursor.accept(call_format.middle))):
            return False
        if call_format.notation:
            return (yield from self._keywords(name, call_format, call_format.notation))
        if (yield from self._object_follows()):
            yield from self._stream_call(name)
        elif form and (yield from cursor.sees(form.start, words(call_format.end)[0])):
            self._output.open_call(name)
            yield from self._parameters(call_format, form, Signature(self._schemas.get(name, {})))
        else:
            return False
        return True

    def _keywords(self, name: str, call_format: ToolCallFormat, notation: Notation) -> Scan[bool]:
        """Reads the arguments of a call in a notation, and returns whether it was a call.

        From a fault on, they are passed on as they were written, so that the client can show the model its mistake.
        """
        cursor, output = self._cursor, self._output
        if not ((call_format.trigger or name in self._schemas) and (yield from arguments_follow(cursor, notation))):
            return False
        output.open_call(name)
        if not (yield from read_arguments(cursor, output.arguments, notation)):
            yield from cursor.until(tuple(words(call_format.end or call_format.closing)[-1:]), output.arguments)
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
        return self._resolve(name) if isinstance(name, str) and (call_format.trigger or self.offers(name)) else None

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
        If the format `may_omit_end_tag`, a value also ends at the call's end, or at a line that opens a declared
        parameter which is still `unseen`. A string in such a format therefore cannot hold either.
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
