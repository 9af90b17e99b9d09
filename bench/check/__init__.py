"""`tokenyard check`: whether this machine can serve, whether it computes rightly, and how fast."""
