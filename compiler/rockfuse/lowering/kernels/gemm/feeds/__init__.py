"""An operand's ways from global memory to a pipelined loop's fragments, in small tasks."""
