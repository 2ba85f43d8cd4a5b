# The operator finds the renames itself, from the templates of the new code.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: rename-orders
spec:
  storeRef: {name: prod}
  stack: Shop
  templates:
    configMapRef: {name: rename-orders}
