"""The `rock` dialect, and the index algebra that its views are made of.

`sizes`, `elements`, `index`, `transforms`, `convolution`, `hints` and `declarations` are plain
Python. The others load MLIR.
"""
