resource "terraform_data" "network" {
  for_each = { blue = "10.0.0.0/24", green = "10.0.1.0/24" }
  input    = each.value
}

resource "terraform_data" "database" {
  for_each = terraform_data.network
  input    = each.value.id
}
