"""Turns token ids into more token ids: the scheduler, the block pool, models and their kernels."""
