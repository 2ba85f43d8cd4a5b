# After rename.yaml: gives the queues a stack of their own. It stops at the plan until that is approved.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: split-sales
spec:
  storeRef: {name: prod}
  stack: shop/prod
  createStack: true
  approval: Manual
  moves:
    - {from: Sales, toStack: sales/prod}
