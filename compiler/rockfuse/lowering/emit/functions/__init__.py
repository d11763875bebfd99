"""Transcendental functions in f32, from range reduction and polynomials, without a branch.

Coefficients are least-squares fits at Chebyshev nodes, lowest order first.
"""
