"""Tokens of the spec language. The builder edits specs with no server at hand, so the server imports these too."""

DEFAULT_INPUT = "x"
"""The input of a block that declares none, and a formula's name for a wire that has no port."""
ALL_COPIES = "[:]"

# Regular expressions for the tokens of a formula.
STRING = "\"[^\"]*\"|'[^']*'"
NUMBER = r"(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?"
NAME = r"(?:\w|[^\x00-\x7f\s])++"

PLUGIN_LAYER = "NnModule@1"

CAPTURE_KEY = "modelkiln_capture"
CAPTURE_VERSION = 1
MAX_INIT_STEPS = 10_000
INIT_WAYS_OUT = "give it another initialiser with init=, or pass the built module and compile with a checkpoint"
CAPTURE_WAYS_OUT = (
    "leave this submodule as a plugin (plugins=, --plugin), or capture the weights only, by giving no inputs"
)
