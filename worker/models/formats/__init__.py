"""The formats of quantised checkpoints. Each is one file and a row in `registry`, and gives a `QuantizedWeight`."""
