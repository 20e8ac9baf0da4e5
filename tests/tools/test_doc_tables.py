import pytest

from tools import doc_tables

PAGE = "Text.\n\n<!-- a.py: One -->\n| x |\n|---|\n| 1 |\n\n<!-- b.py: One -->\n| y |\n\n| z |\n"
OUTPUT = (
    "A machine\n\n### One\n\n| Case | ms |\n|---|--:|\n| **Mean** | 2.5 |\n\n### Two\n\n| w |\n"
)


@pytest.fixture
def readme(tmp_path):
    (tmp_path / "README.md").write_text(PAGE)
    return tmp_path / "README.md"


def test_only_the_scripts_own_tables_are_replaced(readme):
    doc_tables.replace("a.py", doc_tables.printed(OUTPUT), readme.parent)
    fresh = "| Case | ms |\n|---|--:|\n| **Mean** | 2.5 |\n"
    assert readme.read_text() == PAGE.replace("| x |\n|---|\n| 1 |\n", fresh)
    table = doc_tables.marked(readme.parent)["a.py", "One"]
    assert doc_tables.rows(table) == [{"name": "Mean", "ms": "2.5"}]


def test_a_missing_table_changes_nothing(readme):
    with pytest.raises(LookupError, match="no table called 'One'"):
        doc_tables.replace("a.py", {"Two": "| w |\n"}, readme.parent)
    assert readme.read_text() == PAGE
