"""Plugin libraries: finding them on disk, and indexing what they define."""
