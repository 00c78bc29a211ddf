"""Recipes, and the one implementation of "fill this box of this tensor", which ranks and the server both run.

None of it needs torch. `initialisers` imports no NumPy either.
"""
