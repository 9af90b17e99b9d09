"""Builds the grammar that holds an answer to a schema or to calls. The worker applies it."""
