# The bucket of `pulumi login s3://acme-pulumi-state`.
apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: prod
spec:
  tool: pulumi
  s3: {bucket: acme-pulumi-state, region: us-west-2}
  credentials: {secretRef: {name: aws}}
  passphraseRef: {name: pulumi, key: PULUMI_CONFIG_PASSPHRASE}
