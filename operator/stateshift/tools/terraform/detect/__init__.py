"""Reading Terraform's plans and `moved` blocks."""
