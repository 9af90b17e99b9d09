"""The tables of the Prometheus series."""

from tests.reference_tables.markdown import code, table
from tokenyard.frontend.serving.series import FAMILIES
from tokenyard.protocol.metrics import worker_series
from tokenyard.protocol.routing import Fleet, Member, Occupancy, WorkerInfo


def series_table(series):
    """`series` gives each one's name, with neither the prefix nor a counter's suffix, its type, labels and meaning."""
    rows = [
        (f"`{name}{'_total' if kind == 'counter' else ''}`", kind, code(labels), meaning)
        for name, kind, labels, meaning in series
    ]
    return table(["Name", "Type", "Labels", "Measures"], rows)


def frontend_series(by_key):
    return series_table(
        (name, each.kind, each.labels, each.meaning)
        for name, each in FAMILIES.items()
        if ("key" in each.labels) == by_key
    )


def workers_series():
    fleet = Fleet(1, [Member(WorkerInfo("w0", "model", "address", "host", 1), Occupancy())])
    return series_table(
        (each.name.removeprefix("tokenyard_"), each.type, each.samples[0].labels, each.documentation)
        for each in worker_series(fleet)
    )


TABLES = {
    "frontend series": frontend_series(by_key=False),
    "key series": frontend_series(by_key=True),
    "worker series": workers_series(),
}
