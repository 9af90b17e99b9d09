"""The table of the parts of `make gpu-check` that measure speed."""

from tests.reference_tables.markdown import as_markdown, table
from tokenyard.bench.gpu.kernels import KERNEL_PARTS
from tokenyard.bench.gpu.parts import PARTS

ROWS = [(f"`{name}`", as_markdown(part.title)) for name, part in (PARTS | KERNEL_PARTS).items()]
TABLES = {"gpu parts": table(["Part", "Measures"], ROWS)}
