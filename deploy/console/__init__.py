"""The commands that talk to a running server from a terminal: `status`, `chat`, `connect`, `drain` and `reload`."""
