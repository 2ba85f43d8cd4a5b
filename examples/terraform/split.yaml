# Gives the database a state of its own. `stateshift plan` prints the interlock block for each root module.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: split-data
spec:
  storeRef: {name: prod}
  stack: shop/app.tfstate
  createStack: true
  interlock: true
  moves:
    - {from: module.database, toStack: shop/data.tfstate}
