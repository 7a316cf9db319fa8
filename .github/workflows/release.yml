# A tag such as v1.2.3 publishes the archives as a release, and the image as ghcr.io/OWNER/REPOSITORY:v1.2.3.
name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    env:
      VERSION: ${{ github.ref_name }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod

      - name: Build the archives
        run: make dist

      - name: Build the image from the server's archive
        run: |
          tar -xzf dist/aenv-server-*.tar.gz --strip-components=1 --wildcards '*-linux-amd64/bin'
          docker build -f deploy/docker/Dockerfile -t aenv \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.version=$VERSION" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .

      - name: Run a sandbox from it
        timeout-minutes: 15
        run: |
          trap 'docker logs aenv' EXIT
          docker run -d --name aenv --privileged -v aenv:/var/lib/aenv aenv
          docker exec aenv curl -fsS --retry 300 --retry-delay 1 --retry-all-errors http://127.0.0.1:8000/ready
          docker exec aenv aenv exec "$(docker exec aenv aenv start -d)" uname -a
          docker stop --time 300 aenv

      - name: Publish the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          tags=("${VERSION//+/_}")
          [[ $VERSION == *-* ]] || tags+=(latest)
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for tag in "${tags[@]}"; do
            docker tag aenv "$image:$tag"
            docker push "$image:$tag"
          done

      - name: Publish the archives
        run: |
          options=(--verify-tag --generate-notes)
          [[ $VERSION != *-* ]] || options+=(--prerelease)
          gh release create "$VERSION" "${options[@]}" dist/*
