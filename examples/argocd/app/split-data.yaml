apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: split-data
  annotations:
    argocd.argoproj.io/sync-wave: "1"
spec:
  storeRef: {name: prod}
  stack: App
  moves:
    - {from: Db, to: Store, toStack: Data}
