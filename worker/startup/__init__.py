"""Builds the engine that the settings ask for: loads the model, sizes the KV cache and joins the ranks."""
