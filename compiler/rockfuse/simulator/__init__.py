"""A device that runs AMD kernels on the CPU, lane by lane, and checks what they do."""
