# Takes back split.yaml and its interlock, and keeps whatever has been applied since.
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  name: undo-split-data
spec:
  storeRef: {name: prod}
  undo: {name: split-data}
