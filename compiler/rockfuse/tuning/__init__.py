"""Finding the best solver and config by trying them, and remembering the result."""
