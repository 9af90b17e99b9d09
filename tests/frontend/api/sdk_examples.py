"""Examples of the SDKs' request types, made from their annotations, so that a type which an SDK adds is tried too."""

import collections.abc
import functools
import types
import typing

from typing_extensions import get_type_hints, is_typeddict

_SCALARS = {bool: True, int: 7, float: 0.5}
_LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)

members = functools.cache(get_type_hints)


def alternatives(shape):
    """The types that a union allows, other than None, or the one type itself."""
    if typing.get_origin(shape) in (typing.Union, types.UnionType):
        return [each for inner in typing.get_args(shape) for each in alternatives(inner) if each is not type(None)]
    return [shape]


def records(shape):
    """The TypedDicts that a type allows, alone or in a list."""
    found = []
    for each in alternatives(shape):
        found += [each] if is_typeddict(each) else records(typing.get_args(each)[0]) if _is_list(each) else []
    return found


def by_type(*shapes):
    """The TypedDicts in `shapes`, under each value that their `type` may have."""
    found = collections.defaultdict(list)
    for record in (record for shape in shapes for record in records(shape)):
        for kind in examples(members(record)["type"]):
            found[kind].append(record)
    return dict(found)


def examples(shape, word=None):
    """Values of a type that, between them, take every alternative at every depth. They have every optional member.

    Each string is `word`, which for an outermost TypedDict is `zq_` and the name of the member that it is in.
    """
    values = []
    for each in alternatives(shape):
        origin = typing.get_origin(each)
        if is_typeddict(each):
            choices = {key: examples(inner, word or f"zq_{key}_") for key, inner in members(each).items()}
            count = max(map(len, choices.values()), default=1)
            values += [{key: own[n % len(own)] for key, own in choices.items()} for n in range(count)]
        elif origin is typing.Literal:
            values += typing.get_args(each)
        elif _is_list(each):
            values += [[value] for value in examples(typing.get_args(each)[0], word)]
        elif each in _SCALARS:
            values.append(_SCALARS[each])
        elif each is str:
            values.append(word or "zq")
        elif each is object or origin is dict:
            values.append({"x": word or "zq"})
    return values


def _is_list(shape):
    origin = typing.get_origin(shape)
    return origin in _LISTS or getattr(origin, "__name__", "") == "SequenceNotStr"
