"""What a chip is, as data: its instructions, register layouts, LDS and element types."""
