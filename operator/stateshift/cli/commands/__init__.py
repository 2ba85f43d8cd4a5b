"""The commands. Each imports its implementation only when it runs, so that `--help` stays fast."""
