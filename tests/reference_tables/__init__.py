"""The manual's tables that come from the code. `make docs` writes them into the pages.

A page marks a table's place with the lines `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is in `TABLES`.
"""

import re
from pathlib import Path

from tests.reference_tables import api, fields, flags, gpu_parts, limits, models, series

DOCS = Path(__file__).parents[2] / "docs"
MARKED = re.compile(r"(<!-- generated: ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
TABLES = api.TABLES | fields.TABLES | flags.TABLES | gpu_parts.TABLES | limits.TABLES | models.TABLES | series.TABLES


def regenerated(page):
    """A page's text, with each of its marked tables as the code now gives it."""
    return MARKED.sub(lambda marked: f"{marked[1]}\n{TABLES[marked[2]]}\n{marked[3]}", page)
