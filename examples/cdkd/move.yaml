# The table moved to the stack ShopData. `formerly` serves an environment that never saw the rename.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: move-purchases
spec:
  storeRef: {name: shop}
  stack: ShopApi
  moves:
    - from: PurchasesC1D2E3F4
      formerly: [OrdersA9B65338]
      toStack: ShopData
      type: AWS::DynamoDB::Table
