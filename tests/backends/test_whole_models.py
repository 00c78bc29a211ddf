"""Every preset and corpus file, in every format, beside model.py at sizes other than those used for export."""

import pytest

from modelkiln_service.registry.built_in import preset_names
from tests.backends.support import LOADERS, assert_agrees, build, eager, random_inputs, unexported_sizes
from tests.support import CORPUS, REGISTRY, planned

pytestmark = [pytest.mark.integration, pytest.mark.parametrize("format_name", LOADERS)]

SCALED_DOWN = {
    "llama": {"vocab": 64, "width": 24, "hidden": 32, "depth": 2, "heads": 4, "kv_heads": 2},
    "vit": {"image_size": 32, "width": 12, "depth": 1, "classes": 5},
    "unet": {"width": 2, "depth": 2},
}
CORPUS_FILES = sorted([*CORPUS.glob("mlnode/*.mlnode.json"), *CORPUS.glob("nexuml/*.yaml")])


def check(plan, format_name, folder):
    path, warnings = build(plan, format_name, folder)
    assert [each.message for each in warnings if not each.message.startswith("the optional input")] == []
    loaded, model = LOADERS[format_name](path), eager(plan, folder)
    least, larger = unexported_sizes(plan)
    assert least.get("B", 1) == 1
    for sizes in (least, larger, larger | {"B": 1}):
        assert_agrees(loaded, model, random_inputs(plan, sizes))
    path.unlink()


@pytest.mark.parametrize("name", preset_names())
def test_a_preset(tmp_path, name, format_name):
    check(planned(REGISTRY.preset(name), overrides=SCALED_DOWN.get(name)), format_name, tmp_path)


@pytest.mark.corpus
@pytest.mark.parametrize("path", CORPUS_FILES or [None], ids=lambda path: path and path.name)
def test_a_corpus_file(tmp_path, path, format_name):
    check(planned(path), format_name, tmp_path)
