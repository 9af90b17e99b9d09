"""Rewrites the generated tables of every page."""

from tests.reference_tables import DOCS, regenerated

for path in DOCS.glob("*.md"):
    path.write_text(regenerated(path.read_text(encoding="utf-8")), encoding="utf-8")
