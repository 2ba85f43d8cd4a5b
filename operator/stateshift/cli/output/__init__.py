"""Text and JSON output of plans, progress, results and history."""
