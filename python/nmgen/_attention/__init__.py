"""Attention over graphs."""
