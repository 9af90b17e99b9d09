"""Reads the content of an answer, and the calls in it, in any of the formats.

Text is held back from a marker until a name and the start of the arguments have followed it. If they do not, it is
content. From then on it is a call, whose arguments go out as they come. A call that the answer quotes is content.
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
    def __init__(self, cursor: Cursor, output: Output, format: ToolCallFormats, tools: Toolset) -> None:
        self._cursor = cursor
        self._output = output
        self._format = format
        self._parallel = tools.parallel
        self._forced = tools.forced
        self._schemas = {tool.name: tool.parameters for tool in tools.offered}

    def read(self) -> Scan[None]:
        """Reads to the end of the text or, if calls may not be parallel, of the first call."""
        every = [syntax.trigger for syntax in self._format if syntax.trigger]
        # Of two that start alike, how the text is cut would decide which is found, so each stands for the shortest.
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
        """Takes the call that comes next and puts nothing out. If it is not whole, takes only its trigger.

        The call is tried on a cursor of its own that ends where the next call begins, so that a fragment of a call
        cannot swallow a later one, and the time stays linear.
        """
        cursor, mark = self._cursor, self._cursor.mark()
        ends = tuple(syntax.first_line for syntax in self._format if syntax.first_line.startswith(trigger))
        trial = copy.copy(self)
        trial._cursor, trial._output, trial._parallel = Cursor(), Output(0, lambda *_: ""), True
        trial._cursor.feed(cursor.take(len(trigger)))
        for _ in trial._attempt(trigger):
            trial._cursor.feed(piece := (yield from cursor.piece(ends)))
            trial._cursor.ended = not piece
        cursor.rewind(mark)
        cursor.take(trial._cursor.offset if trial._output.called else len(trigger))

    def _attempt(self, trigger: str) -> Scan[None]:
        """Text that no variant takes for a call is not looked at again, which keeps the time linear."""
        cursor, mark, furthest = self._cursor, self._cursor.mark(), len(trigger)
        for syntax in (syntax for syntax in self._format if bool(syntax.trigger) == bool(trigger)):
            if (yield from cursor.accept(syntax.opening)) and (yield from self._call(syntax)):
                yield from self._further_calls(syntax)
                return
            furthest = max(furthest, cursor.rewind(mark))
        self._output.text(cursor.take(furthest))

    def _further_calls(self, syntax: ToolCallFormat) -> Scan[None]:
        cursor = self._cursor
        while self._parallel and syntax.separator is not None:
            mark = cursor.mark()
            if not ((yield from cursor.accept(syntax.separator)) and (yield from self._call(syntax))):
                cursor.rewind(mark)
                yield from cursor.skip(syntax.closing)
                return

    def _call(self, syntax: ToolCallFormat) -> Scan[bool]:
        body = self._envelope if syntax.envelope else self._name_and_arguments
        if not ((yield from self._cursor.accept(syntax.start)) and (yield from body(syntax))):
            return False
        yield from self._cursor.skip(syntax.end)
        self._output.close_call()
        return True

    def _name_and_arguments(self, syntax: ToolCallFormat) -> Scan[bool]:
        cursor, form = self._cursor, syntax.parameters
        yield from cursor.run(SPACES)
        name = yield from cursor.run(NAME)
        name = _NUMBERED.sub("", name) if syntax.numbered else name
        if syntax.aside and (yield from cursor.accept(syntax.aside)):
            yield from cursor.run(NAME)
        if not (name and (yield from cursor.accept(syntax.middle))):
            return False
        if (yield from self._object_follows()):
            yield from self._stream_call(name)
        elif form and (yield from cursor.sees(form.start, words(syntax.end)[0])):
            self._output.open_call(name)
            yield from self._parameters(syntax, form, Signature(self._schemas.get(name, {})))
        else:
            return False
        return True

    def _envelope(self, syntax: ToolCallFormat) -> Scan[bool]:
        """The members may come in any order. Arguments that come before the name have to wait for it."""
        cursor = self._cursor
        members: dict[str, str] = {}
        more = yield from cursor.accept("{")
        while more and (yield from cursor.sees('"')):
            key = decode((yield from self._json()))
            if key not in _ENVELOPE_KEYS or not (yield from cursor.accept(":")):
                return False
            key = "arguments" if key in _ARGUMENT_KEYS else str(key)
            name = self._name(members, syntax) if key == "arguments" else None
            if name and (yield from self._object_follows()):
                yield from self._stream_call(name)
                yield from self._late_members()
                return True
            members[key] = yield from self._json()
            more = yield from cursor.accept(",")
        return bool(members) and (yield from cursor.accept("}")) and self._whole_call(members, syntax)

    def _late_members(self) -> Scan[None]:
        """The arguments have gone out, so whatever else the model had to say here is content."""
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

    def _name(self, members: dict[str, str], syntax: ToolCallFormat) -> str | None:
        """With no marker, only the name of a tool, with arguments, tells a call from an answer in JSON."""
        name = decode(members.get("name", ""))
        return name if isinstance(name, str) and (syntax.trigger or name in self._schemas) else None

    def _whole_call(self, members: dict[str, str], syntax: ToolCallFormat) -> bool:
        arguments = members.get("arguments", "{}" if syntax.trigger else "")
        if isinstance(encoded_twice := decode(arguments), str):
            arguments = encoded_twice
        if not (name := self._name(members, syntax)) or not isinstance(decode(arguments), dict):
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

    def _parameters(self, syntax: ToolCallFormat, form: Parameters, signature: Signature) -> Scan[None]:
        """Writes them as a JSON object, which is closed only if the call is."""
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
            value.close(whole=(yield from self._value(syntax, form, unseen, value.push)))
        if (yield from cursor.sees(*words(syntax.end))):
            write("}")

    def _value(self, syntax: ToolCallFormat, form: Parameters, unseen: set[str], sink: Sink) -> Scan[bool]:
        """Nothing in a value is escaped, so its closing tag counts only if a parameter or an end is next."""
        cursor, ends = self._cursor, words(syntax.end)
        tags = form.end, form.end.strip()
        hints = ("\n" + form.start, "\n" + ends[0], ends[0]) if syntax.forgetful else ()
        if form.middle.endswith("\n"):
            yield from cursor.literal("\n")
        while marker := (yield from cursor.until((*tags, *hints), sink)):
            if marker in hints and ((yield from cursor.sees(syntax.end)) or (yield from self._opens(form, unseen))):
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
