"""Replays a trace of requests through the real router and schedulers, in virtual time."""
