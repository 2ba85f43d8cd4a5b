"""Editing of the checkpoints in Pulumi's S3 backend."""
