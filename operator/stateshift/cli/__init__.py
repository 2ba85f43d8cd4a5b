"""The `stateshift` command. `main.py` lists its subcommands."""
