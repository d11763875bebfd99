"""Kernels whose data decides where they write: atomic scatters, radix sort and suppression."""
