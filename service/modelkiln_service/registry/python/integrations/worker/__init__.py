"""The parts of the integrations that import their library, and so run only in a build worker."""
