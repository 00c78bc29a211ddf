"""Memory estimates. `job`, `spans`, `schedules` and `batch_search` need no torch; the rest run in a build worker."""
