"""The command line, and the processes that it starts.

`cli.py` lists the commands. `serve.py` is the whole of a start: `flags/` reads the options, `planning/` turns them into
settings and a plan, and `launching/` runs the processes. One of those is the supervisor, which starts the workers.
"""
