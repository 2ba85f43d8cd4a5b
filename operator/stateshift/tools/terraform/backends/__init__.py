"""Where Terraform keeps state: the `s3` and `kubernetes` backends, and their locks."""
