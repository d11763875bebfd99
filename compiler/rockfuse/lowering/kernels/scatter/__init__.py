"""Kernels whose data decides where they write: atomic scatters, and the passes of a radix sort."""
