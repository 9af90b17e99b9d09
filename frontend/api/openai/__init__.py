"""The OpenAI dialect, with the extra sampling fields that vLLM's clients send."""
