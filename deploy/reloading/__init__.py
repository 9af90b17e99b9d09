"""Rereads the config and changes a running fleet to match it, or changes nothing."""
