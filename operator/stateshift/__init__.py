"""Rename and move resources in infrastructure state, safely and undoably."""

__version__ = "0.1.0"
