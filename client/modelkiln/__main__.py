"""`python -m modelkiln` is the `modelkiln` command."""

from modelkiln.cli import main

main()
