"""Emitters of thread-level code, which every target shares."""
