"""The indexer: a short-lived process that imports one plugin library and lists what it defines."""
