"""A checkpoint's folder, read into a network over the operations in `ops`."""
