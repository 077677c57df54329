"""nmgen inside other libraries. Each is imported only by its host."""
