# Publishes a tag such as v0.2.0: a static binary and an image, each for amd64 and arm64.
# The repository's variable IMAGE names the image with its registry, and its secrets REGISTRY_USER and REGISTRY_PASSWORD
# are the login there.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

env:
  IMAGE: ${{ vars.IMAGE }}

jobs:
  build:
    strategy:
      matrix:
        include:
          - { architecture: amd64, runner: ubuntu-24.04 }
          - { architecture: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v5
      - name: Build the image, and take the binary out of it
        run: |
          docker build --tag afterwrite .
          docker cp "$(docker create afterwrite):/usr/local/bin/afterwrite" .
      - name: Check the version, the linking, and that both forward a log
        run: |
          test "$(./afterwrite --version)" = "afterwrite ${GITHUB_REF_NAME#v}"
          test "$(readelf --dynamic afterwrite | grep --count NEEDED)" = 0
          test "$(./afterwrite run --once --config demo/afterwrite.toml | wc --lines)" = 4
          test "$(docker run --rm --read-only --tmpfs /tmp --volume "$PWD/demo:/etc/afterwrite:ro" afterwrite run --once | wc --lines)" = 4
      - name: Pack both
        run: |
          mkdir packed
          tar --create --gzip --file "packed/afterwrite-${GITHUB_REF_NAME#v}-linux-$ARCHITECTURE.tar.gz" afterwrite LICENSE
          docker save --output "packed/$ARCHITECTURE.image" afterwrite
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: packed

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Push the image for both architectures
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          tag="${IMAGE:?set the variable IMAGE of the repository}:${GITHUB_REF_NAME#v}"
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          for architecture in amd64 arm64; do
            docker load --input "$architecture.image"
            docker tag afterwrite "$tag-$architecture"
            docker push "$tag-$architecture"
          done
          docker buildx imagetools create --tag "$tag" "$tag-amd64" "$tag-arm64"
      - name: Publish the binaries
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum afterwrite-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes afterwrite-*.tar.gz SHA256SUMS
