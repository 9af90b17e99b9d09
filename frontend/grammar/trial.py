"""The checker's process. It reads a grammar, and prints it with any GBNF turned into Lark, or exits with its fault."""

import json
import resource
import sys
import threading

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

STACK_BYTES = 2 * 2**20
"""Less than a worker's thread has, so that what fits here fits there."""


def main() -> str | None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    document = json.load(sys.stdin.buffer)
    for part in document["grammars"][1:]:
        if "lark_grammar" in part:
            try:
                part["lark_grammar"] = any_to_lark(part["lark_grammar"])
            except Exception as error:  # the library raises nothing narrower
                return f"It is neither Lark with a `start` rule nor GBNF: {error}"
    grammar, faults = json.dumps(document), []
    threading.stack_size(STACK_BYTES)
    compiling = threading.Thread(target=lambda: faults.append(LLMatcher.validate_grammar(grammar)))
    compiling.start()
    compiling.join()
    sys.stdout.write(grammar)
    return faults[0] or None


if __name__ == "__main__":
    sys.exit(main())
