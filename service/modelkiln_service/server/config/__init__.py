"""Server configuration: the settings, their parsers, and defaults that depend on the machine."""
