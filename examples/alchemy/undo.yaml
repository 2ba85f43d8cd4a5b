# Takes back split.yaml, and keeps whatever has been deployed since.
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  name: undo-split-sales
spec:
  storeRef: {name: prod}
  undo: {name: split-sales}
