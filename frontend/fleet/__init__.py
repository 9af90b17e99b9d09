"""Gets tokens from the fleet, whatever happens to its workers. Only `client` has sockets or a clock."""
