"""What thread-level code is written with: values, control flow, LDS, tiles and intrinsics."""
