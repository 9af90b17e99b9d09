"""Seeded conversations with any order of roles, in which every text is a word of its own."""

import itertools
import json
import random

from tests.frontend.families import tool

TOOLS = [tool("tide", {"type": "object", "properties": {"port": {"type": "string"}}}), tool("wind")]
ORDERS = [
    *("uu", "sau", "au", "s", "a", "sc", "c", "ss", "du", "sdu", "usu", "uaau", "uas", "ua"),
    *("suc", "suC", "sutau", "suttau", "sucu", "sunu", "ucs", "ucsau", "uac", "uCCau", "ueu", "uhu", "unCs"),
]
"""Orders of messages, a letter for each.

s, d, u and a are roles, and e is an empty answer. c is a call with its result, and t has text too. C is three calls
whose results are shuffled, h is the same with one result missing, and n is a call with no result."""

_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


def random_order(seed):
    rng = random.Random(seed)
    return "".join(rng.choices("sduuuaaecctChn", k=rng.randint(2, 7)))


def conversation(order, seed=0):
    """The messages, and the words in them. A call has the argument `argN_`, and its result is `resultN_`."""
    rng, numbers, messages, words = random.Random(seed), itertools.count(), [], []

    def word(kind, number=None):
        words.append(f"{kind}{next(numbers) if number is None else number}_")
        return words[-1]

    for letter in order:
        if letter in "sduae":
            messages.append({"role": _ROLES.get(letter, "assistant"), "content": "" if letter == "e" else word("text")})
            continue
        own = [next(numbers) for _ in range(3 if letter in "Ch" else 1)]
        calls = [
            {
                "id": f"call_{number}",
                "type": "function",
                "function": {
                    "name": ("tide", "wind")[number % 2],
                    "arguments": json.dumps({"port": word("arg", number)}),
                },
            }
            for number in own
        ]
        messages.append({"role": "assistant", "content": word("text") if letter == "t" else None, "tool_calls": calls})
        rng.shuffle(own)
        for number in own[letter in "hn" :]:
            messages.append({"role": "tool", "tool_call_id": f"call_{number}", "content": word("result", number)})
    return messages, words
