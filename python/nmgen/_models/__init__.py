"""Whole models: converting, loading, saving and tuning them."""
