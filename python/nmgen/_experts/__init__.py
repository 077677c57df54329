"""Mixtures of experts whose weights are sparse and fixed."""
