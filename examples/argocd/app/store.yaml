apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: prod
  annotations:
    argocd.argoproj.io/sync-wave: "0"
spec:
  tool: cdkd
  s3: {bucket: acme-state, region: eu-west-1}
  credentials:
    secretRef: {name: aws}
