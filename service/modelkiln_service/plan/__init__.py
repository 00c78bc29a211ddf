"""The Plan, its digest and its outline: what analysis hands on to the later stages."""
