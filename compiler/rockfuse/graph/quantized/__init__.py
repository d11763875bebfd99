"""Moves products, pooling and lookups from dequantized tensors onto their 8-bit values."""
