"""From the `rock` dialect down to machine code. All of it runs in worker processes."""
