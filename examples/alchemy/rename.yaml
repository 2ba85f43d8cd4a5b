# The bucket's name was generated from its id, so it is pinned, and the program must now state it as `bucketName`.
# `Orders` is a namespace: every row in it moves.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: rename-assets
spec:
  storeRef: {name: prod}
  stack: shop/prod
  moves:
    - {from: Bucket, to: Assets, type: AWS.S3.Bucket, pin: [bucketName]}
    - {from: Orders, to: Sales}
