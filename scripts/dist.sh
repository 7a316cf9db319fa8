#!/usr/bin/env bash
# Writes the release archives and their SHA256SUMS to DIR, in place of any earlier ones.
#
#   VERSION    what they are named after, and what `aenv version` says (default from git)
#   PLATFORMS  those to build the command line for (default all four)
#
# The same commit and Go give the same bytes.
set -euo pipefail
umask 022

mkdir -p "${1:?usage: dist.sh DIR}"
out=$(realpath "$1")
cd "$(dirname "$0")/.."
version=${VERSION:-$(git describe --tags --always --dirty 2>/dev/null || echo devel)}
if [[ ! $version =~ ^[A-Za-z0-9][A-Za-z0-9.+_-]*$ ]]; then
  echo "a version is letters, digits and .+_-, not '$version'" >&2
  exit 2
fi
time=$(git log -1 --format=%ct 2>/dev/null || date +%s)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CGO_ENABLED=0

# build NAME PACKAGE... puts programs in NAME/bin, with the licences of all that is linked into them.
build() {
  local dir=$work/$1 module source
  shift
  go build -trimpath -ldflags="-s -w -X agentenv/internal/version.release=$version" -o "$dir/bin/" "$@"
  cp LICENSE "$dir/"
  go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' "$@" | sort -u |
    while read -r module source; do
      find "$source" -maxdepth 1 -type f -iregex '.*/\(unlicense\|licen[cs]e\|copying\|notice\)[^/]*' \
        -exec install -D -m 644 -t "$dir/licenses/$module" {} +
    done
}

pack() {
  tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mode=go=u-w --mtime="@$time" -c "$1" | gzip -n >"$work/$1.tar.gz"
}

name=aenv-server-$version-linux-amd64
GOOS=linux GOARCH=amd64 build "$name" ./cmd/aenv ./cmd/aenv-envd
cp -r --parents deploy/install.sh deploy/systemd "$work/$name/"
pack "$name"

for platform in ${PLATFORMS:-linux/amd64 linux/arm64 darwin/amd64 darwin/arm64}; do
  name=aenv-cli-$version-${platform/\//-}
  GOOS=${platform%/*} GOARCH=${platform#*/} build "$name" ./cmd/aenv
  pack "$name"
done

cd "$work"
sha256sum aenv-*.tar.gz >SHA256SUMS
rm -f "$out"/aenv-{server,cli}-*.tar.gz
mv aenv-*.tar.gz SHA256SUMS "$out/"
cat "$out/SHA256SUMS"
