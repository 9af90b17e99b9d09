"""The server's own counts of what it has done, kept past the end of the workers that reported them."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


class Counters:
    def __init__(self, server):
        self._server = server
        self._latest = {}  # by name and labels

    def scrape(self):
        """Call it often. What a worker does between the last call and its end is not counted."""
        with self._server.open("/metrics") as response:
            lines = [line for line in response.read().decode().splitlines() if "_total{" in line]
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                key = sample.name, frozenset(sample.labels.items())
                self._latest[key] = max(self._latest.get(key, 0), int(sample.value))

    def total(self, name, *labels):
        """A counter's sums, by the values of these labels."""
        totals = Counter()
        for key, value in self._latest.items():
            if key[0] == f"tokenyard_{name}_total":
                totals[" ".join(dict(key[1])[label] for label in labels)] += value
        return +totals
