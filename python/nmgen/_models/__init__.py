"""Whole models: converting, loading, saving and tuning them. Pickles of 0.1.0 look for these names here."""

from .epilogues import GatedMlp, Intermediate
from .report import ConvertedLayer, Report

__all__ = ["ConvertedLayer", "GatedMlp", "Intermediate", "Report"]
