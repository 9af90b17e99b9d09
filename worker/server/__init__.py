"""The worker's sockets: requests from frontends, and load and cache events for the router. No torch."""
