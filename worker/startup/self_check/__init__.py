"""Tunes the CUDA kernels on a card, and compares them with plain torch there. `verdict.get_verdict` is the way in."""
