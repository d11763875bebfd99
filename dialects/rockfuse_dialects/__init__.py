"""The `rock` dialect, and the index algebra that its views are made of.

`sizes`, `index`, `transforms` and `convolution` are plain Python. The other modules load MLIR.
"""
