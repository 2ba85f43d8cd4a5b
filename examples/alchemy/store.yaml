# Alchemy's S3 store, in its default bucket. The passphrase is needed only to move sealed rows between stages.
apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: prod
spec:
  tool: alchemy
  s3: {bucket: alchemy-state-123456789012-us-east-1-an, region: us-east-1}
  credentials:
    secretRef: {name: aws}
  passphraseRef: {name: alchemy, key: passphrase}
