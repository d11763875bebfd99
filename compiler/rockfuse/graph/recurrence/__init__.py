"""One recurrent layer as one primitive, whose cell is a small graph of its own."""
