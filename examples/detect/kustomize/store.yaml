# Where cdkd keeps its state. The Secret `aws` holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: prod
spec:
  tool: cdkd
  s3:
    bucket: shop-state
    region: us-east-1
  credentials:
    secretRef: {name: aws}
