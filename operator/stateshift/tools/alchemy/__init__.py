"""Alchemy v2 in S3. A stage is a key prefix, with one object (a row) for each resource or action."""
