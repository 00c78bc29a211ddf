"""Every catalog entry in every format that is said to hold it. They go a few to a model, since an export is slow."""

import pytest

from modelkiln_service.catalog import LAYERS
from tests.backends.catalog_cases import case_of, check
from tests.backends.format_table import COLUMNS, PAGE, updated_page

NAMES = list(LAYERS)
GROUPS = [NAMES[start : start + 8] for start in range(0, len(NAMES), 8)]


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:Using a target size")  # Some examples broadcast on purpose.
@pytest.mark.parametrize("format_name", COLUMNS)
@pytest.mark.parametrize("names", GROUPS, ids="-".join)
def test_layers_agree_with_the_eager_module_at_other_sizes(tmp_path, names, format_name):
    check([name for name in names if case_of(name, format_name)], format_name, tmp_path)


def test_the_table_in_the_docs_is_current():
    assert PAGE.read_text() == updated_page(), "run python -m tests.backends.format_table"
