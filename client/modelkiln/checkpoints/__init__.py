"""Checkpoints as people have them, each presented as one or more safetensors files. Importing these needs no torch."""
