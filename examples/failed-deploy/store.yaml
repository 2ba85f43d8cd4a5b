# `credentials` reach the state bucket. `deployCredentials` reach the stack's resources, and only failedDeploy uses them.
# Each Secret holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: shop
spec:
  tool: cdkd
  s3:
    bucket: shop-state
    region: us-east-1
  credentials:
    secretRef: {name: aws}
  deployCredentials:
    secretRef: {name: aws-deploy}
