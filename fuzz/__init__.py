"""Coverage-guided fuzzing of the readers: `python -m fuzz TARGET -max_total_time=600`."""
