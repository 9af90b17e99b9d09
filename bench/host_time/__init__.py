"""Times the host's share of a GPU worker's decode step, with every kernel free. It needs no GPU."""
