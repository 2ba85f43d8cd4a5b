# It stands for a real resource, and was called `main`.
resource "terraform_data" "vpc" {
  input = "10.0.0.0/16"
}

# The interlock, as `stateshift plan` prints it.
provider "terraform" { alias = "stateshift_rename_vpc" }
resource "terraform_data" "stateshift_rename_vpc" {
  provider = terraform.stateshift_rename_vpc
  input    = "run"
}
# These blocks fail the plan of a state on which StateRefactor rename-vpc has not run.
resource "terraform_data" "stateshift_rename_vpc_not_run" {
  count = 0
  lifecycle { prevent_destroy = true }
}
moved {
  from = terraform_data.main
  to   = terraform_data.stateshift_rename_vpc_not_run["0"]
}
