# Takes the move back, and keeps whatever has been deployed since.
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  name: undo-move-purchases
spec:
  storeRef: {name: shop}
  undo: {name: move-purchases}
