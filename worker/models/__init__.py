"""A checkpoint's folder, read into our own decoder over the operations in `ops`, or into transformers' module."""
