"""How a GEMM is cut into tiles, and what each way costs. Plain Python, with no IR."""
