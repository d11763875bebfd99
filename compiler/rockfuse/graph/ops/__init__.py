"""The ops that users call, with the names, arguments and defaults of PyTorch's."""
