"""From a network's nodes to `rock` ops on tensors."""
