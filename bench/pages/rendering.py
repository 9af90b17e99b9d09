"""Fills in the templates beside this file. Every value is escaped, since some are a server's text."""

from datetime import UTC, datetime
from pathlib import Path

import jinja2

from ..output import number
from .charts import PALETTE

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["number"] = number
_TEMPLATES.globals["palette"] = PALETTE


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values, written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC")
