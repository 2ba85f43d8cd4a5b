# To revert, one commit puts this in place of state/rename-vpc.yaml, and the old code back in network/.
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  name: undo-rename-vpc
spec:
  storeRef: {name: flux}
  undo: {name: rename-vpc}
