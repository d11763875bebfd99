"""What a kernel's simulator bitcode and machine.c agree on."""

# Stored in programs. Raise it when a function of machine.c changes its meaning or its arguments.
VERSION = 1

PREFIX = "sim_"
ENTRY = "sim_entry"
FRAGMENT_BYTES = 32
OPERAND_TYPES = ("f32", "xf32", "f16", "bf16", "i8")
