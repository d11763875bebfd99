"""rockfuse under PyTorch: the backend of `torch.compile`, and recurrent modules."""

from rockfuse.torch.explanation import explain
from rockfuse.torch.recurrent import GRU, LSTM, RNN, convert

__all__ = ["GRU", "LSTM", "RNN", "convert", "explain"]
