"""The kernel of a `rock.gemm`, which serves every convolution and matrix product."""
