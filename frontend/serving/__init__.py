"""Runs one request on the fleet, and turns the workers' deltas into events and metrics."""
