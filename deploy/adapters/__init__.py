"""Finds the adapters that flags and requests name, copies them into a store, and decides what the fleet's list is."""
