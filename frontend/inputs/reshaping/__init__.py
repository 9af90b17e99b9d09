"""Reshapes a conversation so that a chat template neither refuses it nor drops a part of it."""
