"""The assembler and the linker, and reading what they make."""
