"""The kernel for all that is no GEMM or rnn: reductions, pooling and elementwise work."""
