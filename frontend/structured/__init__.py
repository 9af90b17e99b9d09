"""Tool calls, reasoning and structured output: parsers for answers, and grammars that constrain them."""
