# A rename, count to for_each, and every bucket into its own instance of a module.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: tidy-names
spec:
  storeRef: {name: prod}
  stack: shop/app.tfstate
  moves:
    - {from: aws_sqs_queue.q, to: aws_sqs_queue.orders}
    - {from: 'aws_subnet.this[0]', to: 'aws_subnet.this["web"]'}
    - {from: 'aws_subnet.this[1]', to: 'aws_subnet.this["db"]'}
    - {from: 'aws_s3_bucket.b[*]', to: 'module.bucket[*].aws_s3_bucket.this'}
