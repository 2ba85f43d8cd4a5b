"""Comparing a cloud assembly with cdkd's state."""
