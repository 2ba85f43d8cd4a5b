# The construct `Orders` became `Purchases`. Without this, the next deploy would replace the table.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: rename-orders
spec:
  storeRef: {name: shop}
  stack: ShopApi
  moves:
    - {from: OrdersA9B65338, to: PurchasesC1D2E3F4}
