"""The `rockfuse` command, one subcommand a file."""
