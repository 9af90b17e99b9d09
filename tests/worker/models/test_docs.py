"""The table in `docs/models.md` names what the registries hold, and what the tests run."""

import re
from pathlib import Path

from tests.worker.checkpoints import MULTIMODAL_VARIANTS, TRANSFORMERS_VARIANTS, VARIANTS
from tokenyard.worker.models.formats.registry import FORMATS
from tokenyard.worker.models.hf_config import ALIASES
from tokenyard.worker.models.registry import FAMILIES, MULTIMODAL

PAGE = (Path(__file__).parents[3] / "docs/models.md").read_text()


def documented(kind, path):
    cells = re.findall(rf"^\| (?:{kind}) \|([^|]*)\| {path} \|", PAGE, re.MULTILINE)
    return set(re.findall("`(.+?)`", "".join(cells)))


def test_the_native_families():
    assert documented("Family", "Native") == FAMILIES.keys() == {family for family, _ in VARIANTS.values()}


def test_the_aliases():
    assert documented("Alias", "Native") == ALIASES.keys() and set(ALIASES.values()) <= FAMILIES.keys()


def test_the_formats():
    assert documented("Format", "Native") == FORMATS.keys()


def test_the_multimodal_types_that_run_natively():
    assert documented("Multimodal", "Native") == MULTIMODAL.keys()
    tested = {(outer, fields["text_config"]["model_type"]) for outer, fields in MULTIMODAL_VARIANTS.values()}
    assert tested == {(outer, inner) for outer, inners in MULTIMODAL.items() for inner in inners}


def test_the_types_on_the_transformers_path():
    tested = {family for family, _ in TRANSFORMERS_VARIANTS.values()} - FAMILIES.keys()
    assert documented("Family|Multimodal", "transformers") == {*tested, "gpt2"}
