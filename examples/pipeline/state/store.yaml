apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: prod
  namespace: shop  # Part of each run's name, so it must be the one that the cluster uses.
spec:
  tool: cdkd
  s3: {bucket: acme-state, region: eu-west-1}
  credentials:
    secretRef: {name: aws}
