"""The `.mlnode.json` notation, versions 1.0 and 1.1, with the meaning that mlnode's runtime gives it."""
