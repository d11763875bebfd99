"""The process that holds MLIR, and what it answers to each request."""
