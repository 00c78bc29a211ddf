"""Programs that measure modelkiln through a real server. docs/performance.md has the method and the figures."""
