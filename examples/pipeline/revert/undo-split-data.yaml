# To revert, one commit puts this in place of state/split-data.yaml, and the old code back.
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  name: undo-split-data
  namespace: shop
spec:
  storeRef: {name: prod}
  undo: {name: split-data}
