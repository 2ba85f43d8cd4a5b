# From the Secret in which tofu-controller keeps the state of the Terraform resource `shop`, to the bucket of store.yaml.
apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: cluster
spec:
  tool: terraform
  kubernetes: {}
  exportTo: [prod]
---
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: export-network
spec:
  storeRef: {name: cluster}
  stack: shop
  createStack: true
  interlock: true
  moves:
    - {from: module.network, toStack: shop/network.tfstate, toStoreRef: {name: prod}}
