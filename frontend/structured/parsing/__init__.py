"""Finds the reasoning and the tool calls in what a model writes, as it writes it."""
