"""The tables of model families, weight formats and parsers."""

from tests.reference_tables.markdown import code, table
from tokenyard.frontend.structured.parsing import formats as parsers
from tokenyard.worker.models.formats.registry import FORMATS
from tokenyard.worker.models.hf_config import ALIASES
from tokenyard.worker.models.registry import FAMILIES, MULTIMODAL
from tokenyard.worker.models.vision.registry import VISION_FAMILIES


def families():
    rows = [
        ("Text", code(sorted(FAMILIES | ALIASES))),
        ("Text and [images](images.md)", code(sorted(VISION_FAMILIES))),
        ("Multimodal, but served for text only", code(sorted(MULTIMODAL.keys() - VISION_FAMILIES.keys()))),
    ]
    return table(["Kind", "`model_type`"], rows)


def formats():
    return table(["`quant_method`", "Holds"], [(f"`{name}`", each.__doc__) for name, each in FORMATS.items()])


def tool_parsers():
    rows = [(f"`{name}`", code(parsers.TOOL_PARSER_ALIASES.get(name, ()))) for name in sorted(parsers.CALL_FORMATS)]
    return table(["Tool parser", "vLLM's other names for it"], rows)


def reasoning_parsers():
    rows = [
        (
            f"`{name}`",
            code([each.opening.strip(), each.closing]) + (". The first may be left out" if each.starts_inside else ""),
            code(parsers.REASONING_PARSER_ALIASES.get(name, ())),
        )
        for name, each in sorted(parsers.REASONING_FORMATS.items())
    ]
    return table(["Reasoning parser", "Tags", "vLLM's other names for it"], rows)


TABLES = {
    "families": families(),
    "formats": formats(),
    "tool parsers": tool_parsers(),
    "reasoning parsers": reasoning_parsers(),
}
