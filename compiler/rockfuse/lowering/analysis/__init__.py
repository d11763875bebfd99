"""What passes and kernels both ask of the IR: accesses, contiguity and fusion."""
