"""The tests have a small checkpoint of every model type that `docs/models.md` names."""

import re
from pathlib import Path

from tests.worker.checkpoints import MULTIMODAL_VARIANTS, TRANSFORMERS_VARIANTS, VARIANTS
from tokenyard.worker.models.hf_config import ALIASES
from tokenyard.worker.models.registry import FAMILIES, MULTIMODAL


def test_every_native_family_has_a_checkpoint():
    assert FAMILIES.keys() == {family for family, _ in VARIANTS.values()}


def test_every_alias_stands_for_a_native_family():
    assert set(ALIASES.values()) <= FAMILIES.keys()


def test_every_multimodal_type_has_a_checkpoint_with_each_text_model():
    tested = {(outer, fields["text_config"]["model_type"]) for outer, fields in MULTIMODAL_VARIANTS.values()}
    assert tested == {(outer, inner) for outer, inners in MULTIMODAL.items() for inner in inners}


def test_the_manual_names_the_types_that_are_tested_on_the_transformers_path():
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    sentence = page.partition("The tests cover")[2].partition(".")[0]
    tested = {family for family, _ in TRANSFORMERS_VARIANTS.values()} - FAMILIES.keys()
    assert set(re.findall("`(.+?)`", sentence)) == {*tested, "gpt2"}
