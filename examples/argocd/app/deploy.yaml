# The deploy is a hook, made anew at each sync. The StateRefactor must not be one.
apiVersion: batch/v1
kind: Job
metadata:
  name: deploy
  annotations:
    argocd.argoproj.io/hook: Sync
    argocd.argoproj.io/sync-wave: "2"
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: deploy
      containers:
        - name: deploy
          # Your CDK app and cdkd. The commit that adds the StateRefactor also changes this tag.
          image: registry.example.com/acme/shop-infrastructure:v42
          command: [npx, --no, cdkd, deploy, --all]
