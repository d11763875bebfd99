"""MIOpenDriver lines: reading them, turning them into graphs, and replaying those."""
