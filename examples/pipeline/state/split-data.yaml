apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: split-data
  namespace: shop
spec:
  storeRef: {name: prod}
  stack: App
  moves:
    - {from: Db, to: Store, toStack: Data}
