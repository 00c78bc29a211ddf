"""Hugging Face configs as specs: a family's file says which model a config.json describes."""
