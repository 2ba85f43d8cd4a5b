"""Rollback of a failed cdkd deploy, in AWS and in the state."""
