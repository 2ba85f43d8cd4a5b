# Gives the component `store` to the stack shop/data, and tidies what stays.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: split-data
spec:
  storeRef: {name: prod}
  stack: shop/app
  forget: [legacy]
  moves:
    - {from: store, toStack: shop/data}
    - {from: "aws:sqs/queue:Queue::queue", to: jobs}
