"""Checking a program's results: data to run it on, and how far off they may be."""
