"""Runs the frontends, the router and the supervisor as child processes, restarts them, and reports the start-up."""
