"""Reads a checkpoint's folder into a native model, which is written in `ops`, or into transformers' own module."""
