"""The docs' table of which formats hold which layers."""

from tests.backends.format_table import PAGE, updated_page


def test_the_table_in_the_docs_is_current():
    assert PAGE.read_text() == updated_page(), "run python -m tests.backends.format_table"
