"""Networks in plain Python: the graph, its ops, and what maps one graph to another."""
