# A tag vX.Y.Z publishes the image and the chart. The `release` environment needs the variable REGISTRY,
# as HOST/FOLDER, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    environment: release
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      IMAGE: ${{ vars.REGISTRY }}/stateshift
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check the tag and the settings
        run: |
          : "${REGISTRY:?Set the variable REGISTRY.}"
          test "v$(yq .version charts/stateshift/Chart.yaml)" = "$GITHUB_REF_NAME"
          echo "VERSION=${GITHUB_REF_NAME#v}" >> "$GITHUB_ENV"
      - name: Install Helm
        run: make .tools/.installed && echo "$PWD/.tools/bin" >> "$GITHUB_PATH"
      - name: Log in
        run: docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_PASSWORD"
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - id: image
        uses: docker/build-push-action@v6
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          push: true
          sbom: true
          tags: ${{ env.IMAGE }}:${{ env.VERSION }}
          labels: |
            org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
            org.opencontainers.image.revision=${{ github.sha }}
            org.opencontainers.image.version=${{ env.VERSION }}
      - name: Publish the chart, pointing at this image and this release's runbooks
        run: |
          yq --inplace '.image.repository = strenv(IMAGE) | .monitoring.runbookUrl = strenv(RUNBOOKS)' \
            charts/stateshift/values.yaml
          helm package charts/stateshift --destination dist
          helm push "dist/stateshift-$VERSION.tgz" "oci://$REGISTRY/charts"
        env:
          RUNBOOKS: ${{ github.server_url }}/${{ github.repository }}/blob/${{ github.ref_name }}/docs/runbooks.md
      - name: Attach the chart and the plain manifests to a release
        run: |
          make manifests HELM_ARGS="--set image.digest=$DIGEST"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*.tgz dist/install/stateshift.yaml
        env:
          DIGEST: ${{ steps.image.outputs.digest }}
          GH_TOKEN: ${{ github.token }}
