"""nmgen inside other libraries."""
