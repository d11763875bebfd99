"""Reverse-mode differentiation, from graph to graph. Only primitives have rules."""
