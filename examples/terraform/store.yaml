# The `s3` backend. Without a `dynamodb_table`, set `terraform: {locking: LockfileOnly}` if the backend sets
# `use_lockfile`, and `terraform: {locking: None}` if it does not.
apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: prod
spec:
  tool: terraform
  s3: {bucket: acme-state, region: eu-west-1}
  terraform: {dynamodbTable: locks}
  credentials:
    secretRef: {name: aws}
