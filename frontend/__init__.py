"""The HTTP side: API dialects, prompts and text. It keeps nothing between requests."""
