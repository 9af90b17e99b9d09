"""What the components share: wire messages, block hashes, sockets and the description of a model."""
