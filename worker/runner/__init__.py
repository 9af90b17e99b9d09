"""Runs the scheduler's steps: on the native model, on a transformers module, or on a timing model."""
