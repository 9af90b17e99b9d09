"""Named keys for tests, and a small request in each dialect."""

from tokenyard.frontend.keys import NamedKey, Rights, key_digest

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
GENERATING = {
    "/v1/completions": {"prompt": "x", "max_tokens": 1},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": CHAT,
    "/completion": {"prompt": "x", "n_predict": 1},
}


def named(name, **rights):
    """A tenant whose key is its name followed by `-key`."""
    return NamedKey(name, (key_digest(f"{name}-key".encode()),), Rights(**{"monitor": False} | rights))


def bearing(name):
    return {"Authorization": f"Bearer {name}-key"}
