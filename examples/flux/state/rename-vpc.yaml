apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: rename-vpc
spec:
  storeRef: {name: flux}
  stack: network  # The Terraform resource's name, which is its Secret's suffix.
  interlock: true
  moves:
    - {from: terraform_data.main, to: terraform_data.vpc}
