"""What a kernel's simulator bitcode and machine.c agree on."""

# Stored in programs. Raise it when a function of machine.c changes its meaning or its arguments.
VERSION = 1

PREFIX = "sim_"
ENTRY = "sim_entry"
FRAGMENT_BYTES = 32
OPERAND_TYPES = (
    "f32",
    "xf32",
    "f16",
    "bf16",
    "i8",
    "f8E4M3FN",
    "f8E4M3FNUZ",
    "f8E5M2",
    "f8E5M2FNUZ",
)
