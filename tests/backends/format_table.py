"""The table in docs/formats.md of which formats hold which layers. Run this module to write it there."""

import re
from collections import defaultdict

from modelkiln_service.catalog import LAYERS
from tests.backends.catalog_cases import FIXED_SIZES, case_of, obstacles
from tests.support import ROOT

PAGE = ROOT / "docs" / "formats.md"
COLUMNS = ("torchscript", "pt2", "onnx")


def support(name, format_name):
    if reasons := "; ".join(obstacles(name, format_name)):
        return f"unless it {reasons}" if case_of(name, format_name) else f"**no**: it {reasons}"
    return FIXED_SIZES.get((name, format_name), "yes")


def updated_page():
    rows = defaultdict(list)
    for name in LAYERS:
        rows[tuple(support(name, format_name) for format_name in COLUMNS)].append(f"`{name}`")
    everywhere = rows.pop(("yes",) * len(COLUMNS))
    lines = [("Layers", *COLUMNS), ("---",) * (1 + len(COLUMNS))]
    lines += [(", ".join(names), *cells) for cells, names in rows.items()]
    lines += [(f"The other {len(everywhere)}", *["yes"] * len(COLUMNS))]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return re.sub(
        r"(?s)(<!-- generated .*?-->\n).*?(<!-- end -->)", lambda old: old[1] + table + old[2], PAGE.read_text()
    )


if __name__ == "__main__":
    PAGE.write_text(updated_page())
