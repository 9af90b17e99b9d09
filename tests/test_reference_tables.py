"""The manual's generated tables are those that the code gives."""

from tests.reference_tables import DOCS, MARKED, TABLES, regenerated

PAGES = {path.name: path.read_text(encoding="utf-8") for path in DOCS.glob("*.md")}


def test_the_generated_tables_are_up_to_date():
    assert [name for name, page in PAGES.items() if regenerated(page) != page] == [], "Run `make docs`."


def test_each_generated_table_is_on_one_page():
    assert sorted(marked[2] for page in PAGES.values() for marked in MARKED.finditer(page)) == sorted(TABLES)
