"""Images in a conversation: where they come from, their limits, and the tokens that stand for them."""
