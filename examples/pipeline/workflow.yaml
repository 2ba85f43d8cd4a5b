# A deploy from outside the cluster. The operator applies state/; this waits for that, and never deploys ahead of it.
name: Deploy

on:
  push:
    branches: [main]

concurrency: deploy

permissions:
  contents: read
  id-token: write

jobs:
  deploy:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.DEPLOY_ROLE }}
          aws-region: eu-west-1
      - name: Install the app and stateshift
        run: npm ci && pipx install "git+$STATESHIFT_REPOSITORY"
        env:
          STATESHIFT_REPOSITORY: ${{ vars.STATESHIFT_REPOSITORY }}
      - run: npx --no cdkd synth
      # With no cluster at all, `stateshift apply -f state` takes this step's place.
      - name: Wait until every manifest has been applied
        run: until stateshift status -f state; do sleep 10; done
        timeout-minutes: 10
      - name: Refuse a deploy that would destroy something
        run: stateshift check --cdk-out cdk.out -f state/store.yaml
      - run: npx --no cdkd deploy --all
