"""The processes that hold MLIR, and what is said to them."""
