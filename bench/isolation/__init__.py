"""Measures what one large request, or a fault of the machine, does to another client's stream."""
