resource "terraform_data" "net" {
  count = 2
  input = "10.0.${count.index}.0/24"
}

resource "terraform_data" "db" {
  count = 2
  input = terraform_data.net[count.index].id
}
