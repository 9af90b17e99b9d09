"""Reads the content of an answer, and the calls in it, in any of the formats.

Text is held back from a marker until a name and the start of the arguments have followed it. If they do not, it is
content. From then on it is a call, whose arguments go out as they come.
"""

import json
import re

from ..tools import NAME, Schema, Toolset
from .cursor import SPACES, Cursor, Scan, words
from .formats import CallFormat, Parameters, Syntax
from .output import Output
from .values import declared_types, decode, to_json

_KEY = re.compile(r'[^<>"\n]*')
_NUMBERED = re.compile(r"^functions\.|:\d+$")
_ARGUMENT_KEYS = ("arguments", "parameters")
_ENVELOPE_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class CallReader:
    def __init__(self, cursor: Cursor, output: Output, format: CallFormat, tools: Toolset) -> None:
        self._cursor = cursor
        self._output = output
        self._format = format
        self._parallel = tools.parallel
        self._schemas = {tool.name: tool.parameters for tool in tools.offered}

    def read(self) -> Scan[None]:
        """Reads to the end of the text or, if calls may not be parallel, of the first call."""
        triggers = tuple(syntax.trigger for syntax in self._format if syntax.trigger)
        trigger: str | None = ""
        while trigger is not None:
            yield from self._attempt(trigger)
            if self._output.calls and not self._parallel:
                return
            trigger = yield from self._cursor.until(triggers, self._output.text)

    def _attempt(self, trigger: str) -> Scan[None]:
        """Text that no variant takes for a call is not looked at again, which keeps the time linear."""
        cursor, mark, furthest = self._cursor, self._cursor.mark(), len(trigger)
        for syntax in (syntax for syntax in self._format if bool(syntax.trigger) == bool(trigger)):
            if (yield from cursor.accept(syntax.opening)) and (yield from self._call(syntax)):
                yield from self._further_calls(syntax)
                return
            furthest = max(furthest, cursor.rewind(mark))
        self._output.text(cursor.take(furthest))

    def _further_calls(self, syntax: Syntax) -> Scan[None]:
        cursor = self._cursor
        while self._parallel and syntax.separator is not None:
            mark = cursor.mark()
            if not ((yield from cursor.accept(syntax.separator)) and (yield from self._call(syntax))):
                cursor.rewind(mark)
                yield from cursor.skip(syntax.closing)
                return

    def _call(self, syntax: Syntax) -> Scan[bool]:
        body = self._envelope if syntax.envelope else self._name_and_arguments
        if not ((yield from self._cursor.accept(syntax.start)) and (yield from body(syntax))):
            return False
        yield from self._cursor.skip(syntax.end)
        self._output.close_call()
        return True

    def _name_and_arguments(self, syntax: Syntax) -> Scan[bool]:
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
            yield from self._parameters(form, words(syntax.end)[0], self._schemas.get(name, {}))
        else:
            return False
        return True

    def _envelope(self, syntax: Syntax) -> Scan[bool]:
        """The members may come in any order. Arguments that come before the name have to wait for it."""
        cursor, opened = self._cursor, False
        members: dict[str, str] = {}
        more = yield from cursor.accept("{")
        while more and (yield from cursor.sees('"')):
            key = decode((yield from self._json()))
            if not (opened or key in _ENVELOPE_KEYS) or not (yield from cursor.accept(":")):
                break
            key = "arguments" if key in _ARGUMENT_KEYS else str(key)
            name = None if opened or key != "arguments" else self._name(members, syntax)
            if name and (yield from self._object_follows()):
                opened = True
                yield from self._stream_call(name)
            else:
                members[key] = yield from self._json()
            more = yield from cursor.accept(",")
        closed = bool(opened or members) and (yield from cursor.accept("}"))
        return opened or (closed and self._whole_call(members, syntax))

    def _name(self, members: dict[str, str], syntax: Syntax) -> str | None:
        """With no marker, only the name of a tool tells a call from an answer in JSON."""
        name = decode(members.get("name", ""))
        return name if isinstance(name, str) and (syntax.trigger or name in self._schemas) else None

    def _whole_call(self, members: dict[str, str], syntax: Syntax) -> bool:
        arguments = members.get("arguments", "{}")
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

    def _parameters(self, form: Parameters, end: str, schema: Schema) -> Scan[None]:
        """Writes them as a JSON object, which is closed only if the call is."""
        cursor, write, comma = self._cursor, self._output.arguments, ""
        properties = found if isinstance(found := schema.get("properties"), dict) else {}
        write("{")
        while (yield from cursor.accept(form.start)):
            key = yield from cursor.run(_KEY)
            if form.json_middle and (yield from cursor.accept(form.json_middle)):
                types = set()
            elif (yield from cursor.accept(form.middle)):
                types = {"string"} if form.json_middle else declared_types(properties.get(key), schema)
            else:
                return
            write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            comma = ", "
            if not (yield from self._value(form, end, types)):
                return
        if (yield from cursor.sees(end)):
            write("}")

    def _value(self, form: Parameters, end: str, types: set[str]) -> Scan[bool]:
        """Nothing in a value is escaped, so its closing tag counts only if a parameter or the call's end is next."""
        cursor, write, streamed = self._cursor, self._output.arguments, types == {"string"}
        pieces: list[str] = []
        sink = (lambda text: write(json.dumps(text, ensure_ascii=False)[1:-1])) if streamed else pieces.append
        if form.middle.endswith("\n"):
            yield from cursor.literal("\n")
        write('"' if streamed else "")
        while tag := (yield from cursor.until((form.end, form.end.strip()), sink)):
            cursor.take(len(tag))
            if (yield from cursor.sees(form.start, end)):
                write('"' if streamed else to_json("".join(pieces), types))
                return True
            sink(tag)
        write("".join(pieces))
        return False
