# To revert, one commit puts this in place of app/split-data.yaml, and the old tag back in app/deploy.yaml.
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  name: undo-split-data
  annotations:
    argocd.argoproj.io/sync-wave: "1"
spec:
  storeRef: {name: prod}
  undo: {name: split-data}
