"""One MLIR pass a file. `pipeline.py` lists them in order."""
