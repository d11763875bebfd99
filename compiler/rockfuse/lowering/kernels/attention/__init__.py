"""The kernels of a `rock.attention`. `tiling/attention.py` describes the form that they share."""
