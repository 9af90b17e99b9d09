"""Reads a serving command's flags, variables, config file and keys, in Tokenyard's spellings or in vLLM's."""
