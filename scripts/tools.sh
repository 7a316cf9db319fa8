#!/usr/bin/env bash
# Installs, under .cache/, what building and testing need and this machine lacks.
#
#   tools.sh go      the Go toolchain
#   tools.sh test    the SDKs, their runtimes, the linters, Schemathesis, a registry, an S3 store and etcd
#   tools.sh slow    what only the slow tests need
#   tools.sh peers   nginx and HAProxy, for `aenv bench network`; slow includes them
#   tools.sh deploy  what the slow tests of deploy/ need; slow includes it
#   tools.sh lab     what the lab needs beyond `aenv setup`
#
# Programs come from PATH where it has the right version, then from conda-forge
# if micromamba is there, and last from their makers, checked against the makers'
# checksums. Everything is linked into .cache/bin.
set -euo pipefail

GO_VERSION=1.26.8
NODE20_VERSION=20.20.2
NODE_NEWEST_VERSION=26.10.0
GOLANGCI_VERSION=2.12.2
GOTESTSUM_VERSION=1.13.0
SEAWEEDFS_VERSION=4.18
KUBERNETES_VERSION=1.34
: "${GO_DOWNLOADS:=https://dl.google.com/go}" "${NODE_DOWNLOADS:=https://nodejs.org/dist}"
: "${SEAWEEDFS_DOWNLOADS:=https://github.com/seaweedfs/seaweedfs/releases/download}"

cd "$(dirname "$0")/.."
cache=$PWD/.cache
mkdir -p "$cache/bin"
export PATH=$cache/bin:$PATH

say() { echo "==> $*" >&2; }
has() { command -v "$1" >/dev/null; }

sudo=()
[ "$(id -u)" = 0 ] || sudo=(sudo)

apt_install() {
  say "installing $*"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=600 \
    --no-install-recommends "$@" >/dev/null
}

# download DIR ARCHIVE_URL CHECKSUMS_URL unpacks a .tar.gz as DIR.
download() {
  local dir=$1 archive=$1.tar.gz sums sum
  has curl || apt_install curl ca-certificates
  say "downloading $2"
  curl -fL --progress-bar -o "$archive" "$2"
  sums=$(curl -fsSL "$3")
  sum=$(sha256sum "$archive" | cut -d' ' -f1)
  if ! grep -Eq "^$sum( +${2##*/})?\$" <<<"$sums"; then
    rm "$archive"
    echo "$2 does not match $3" >&2
    exit 1
  fi
  rm -rf "$dir"
  mkdir "$dir"
  tar -xzf "$archive" -C "$dir" --strip-components=1
  rm "$archive"
}

# conda DIR SPEC succeeds if it could install SPEC in DIR.
conda() {
  has micromamba || return 1
  say "installing $2 from conda-forge"
  rm -rf "$1"
  micromamba create -q -y -p "$1" -c conda-forge "$2" >/dev/null
}

install_go() {
  local have
  have=$(GOTOOLCHAIN=local go env GOVERSION 2>/dev/null || true)
  if printf '%s\n' "go$(sed -n 's/^go //p' go.mod)" "$have" | sort -CV; then return; fi
  local url=$GO_DOWNLOADS/go$GO_VERSION.linux-amd64.tar.gz
  conda "$cache/go" "go-nocgo=${GO_VERSION%.*}" || download "$cache/go" "$url" "$url.sha256"
  ln -sf "$cache/go/bin/go" "$cache/bin/go"
}

# install_node NAME VERSION provides that major version of Node as .cache/bin/NAME.
install_node() {
  local dir=$cache/$1 major=${2%%.*} url=$NODE_DOWNLOADS/v$2
  if [ -x "$cache/bin/$1" ]; then return; fi
  if [[ $(node --version 2>/dev/null) == "v$major".* ]] && has npm; then
    dir=$(dirname "$(dirname "$(node -p process.execPath)")")
  else
    conda "$dir" "nodejs=$major" || download "$dir" "$url/node-v$2-linux-x64.tar.gz" "$url/SHASUMS256.txt"
    "$dir/bin/node" --version >/dev/null 2>&1 || apt_install libatomic1
  fi
  ln -sf "$dir/bin/node" "$cache/bin/$1"
}

install_sdks() {
  install_node node20 "$NODE20_VERSION"
  install_node node-newest "$NODE_NEWEST_VERSION"
  local dir
  for dir in examples test/sdk/node20 test/sdk/newest; do
    if [ ! "$dir/node_modules/.package-lock.json" -nt "$dir/package-lock.json" ]; then
      say "installing the TypeScript SDK in $dir"
      (cd "$dir" && PATH=$(dirname "$(readlink "$cache/bin/node-newest")"):$PATH npm ci --silent --no-audit --no-fund)
    fi
  done

  local done=$cache/venv/installed
  if [ "$done" -nt test/sdk/requirements.txt ] && [ "$done" -nt examples/requirements.txt ]; then return; fi
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
  say "installing the Python SDK, mypy and ruff"
  python3 -m venv --clear "$cache/venv"
  "$cache/venv/bin/pip" install -q --disable-pip-version-check -r test/sdk/requirements.txt
  touch "$done"
}

install_schemathesis() {
  local done=$cache/schemathesis/installed
  if [ "$done" -nt test/fuzz/requirements.txt ]; then return; fi
  say "installing Schemathesis"
  python3 -m venv --clear "$cache/schemathesis"
  "$cache/schemathesis/bin/pip" install -q --disable-pip-version-check -r test/fuzz/requirements.txt
  touch "$done"
}

install_checkers() {
  has shellcheck || apt_install shellcheck
  if [ ! -x "$cache/bin/gotestsum" ]; then
    say "building gotestsum"
    GOBIN=$cache/bin go install "gotest.tools/gotestsum@v$GOTESTSUM_VERSION"
  fi
  if [ -x "$cache/bin/golangci-lint" ]; then return; fi
  if conda "$cache/golangci" "golangci-lint=$GOLANGCI_VERSION"; then
    ln -sf "$cache/golangci/bin/golangci-lint" "$cache/bin/"
  else
    say "building golangci-lint"
    GOBIN=$cache/bin go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$GOLANGCI_VERSION"
  fi
}

# unpack DIR PACKAGE... puts Debian packages' files in DIR. Installing a server's
# package would start it, listening on every address.
unpack() {
  local dir=$1
  shift
  say "unpacking $*"
  rm -rf "$dir"
  mkdir "$dir"
  "${sudo[@]}" apt-get update -qq
  (
    cd "$dir"
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@"
    for deb in ./*.deb; do dpkg-deb -x "$deb" . && rm "$deb"; done
  )
}

install_registry() {
  if has docker-registry; then return; fi
  unpack "$cache/docker-registry" docker-registry
  ln -sf "$cache/docker-registry/usr/bin/docker-registry" "$cache/bin/"
}

install_etcd() {
  if has etcd; then return; fi
  unpack "$cache/etcd" etcd-server
  ln -sf "$cache/etcd/usr/bin/etcd" "$cache/bin/"
}

# install_peer NAME provides a proxy that `aenv bench network` measures, with the libraries that this machine lacks.
install_peer() {
  if has "$1"; then return; fi
  local dir libraries
  dir=$(realpath "$cache")/$1
  "${sudo[@]}" apt-get update -qq
  mapfile -t libraries < <(apt-get install -s --no-install-recommends "$1" | awk '$1 == "Inst" && $2 ~ /^lib/ { print $2 }')
  unpack "$dir" "$1" "${libraries[@]}"
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$dir/usr/lib/x86_64-linux-gnu:$dir/usr/lib" "$dir/usr/sbin/$1" >"$cache/bin/$1"
  chmod +x "$cache/bin/$1"
}

install_seaweedfs() {
  if [ -x "$cache/bin/weed" ]; then return; fi
  local dir=$cache/seaweedfs url=$SEAWEEDFS_DOWNLOADS/$SEAWEEDFS_VERSION/linux_amd64.tar.gz
  if ! conda "$dir" "seaweedfs=$SEAWEEDFS_VERSION"; then
    has curl || apt_install curl ca-certificates
    say "downloading $url"
    mkdir -p "$dir/bin"
    curl -fL --progress-bar -o "$dir/weed.tar.gz" "$url"
    # Its makers publish only an MD5.
    echo "$(curl -fsSL "$url.md5" | cut -c1-32)  $dir/weed.tar.gz" | md5sum --check --quiet
    tar -xzf "$dir/weed.tar.gz" -C "$dir/bin" weed
    rm "$dir/weed.tar.gz"
  fi
  ln -sf "$dir/bin/weed" "$cache/bin/"
}

install_harbor() {
  local done=$cache/harbor/installed python
  if [ "$done" -nt test/harbor/requirements.txt ]; then return; fi
  for python in python3 python3.12 "$cache/python/bin/python"; do
    if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then break; fi
    python=
  done
  if [ -z "$python" ]; then
    if ! conda "$cache/python" python=3.12; then
      echo "Harbor needs Python 3.12 or later: put python3.12, or micromamba, on PATH" >&2
      exit 1
    fi
    python=$cache/python/bin/python
  fi
  say "installing Harbor"
  "$python" -m venv --clear "$cache/harbor"
  "$cache/harbor/bin/pip" install -q --disable-pip-version-check --no-compile -r test/harbor/requirements.txt
  touch "$done"
}

# The lab shows the host's files to its machine with virtiofsd, which QEMU 7 still includes.
install_lab() {
  if [ -x /usr/libexec/virtiofsd ] || [ -x /usr/lib/qemu/virtiofsd ]; then return; fi
  apt_install virtiofsd
}

# install_from_conda SPEC PROGRAM... is for programs that Debian lacks.
install_from_conda() {
  local spec=$1 dir=$cache/${1%%=*} program
  shift
  if [ -x "$cache/bin/$1" ]; then return; fi
  if ! conda "$dir" "$spec"; then
    if has "$1"; then return; fi
    echo "the tests of deploy/ need $*: put that, or micromamba, on PATH" >&2
    exit 1
  fi
  for program; do ln -sf "$dir/bin/$program" "$cache/bin/"; done
}

install_deploy() {
  if ! has buildah || ! has podman || ! has runc || ! has ip; then apt_install buildah podman runc iproute2; fi
  has mmdebstrap || apt_install mmdebstrap
  install_from_conda docker-compose docker-compose
  install_from_conda actionlint actionlint
  install_from_conda "kubernetes-client=$KUBERNETES_VERSION" kubectl
  install_from_conda "kubernetes-server=$KUBERNETES_VERSION" kube-apiserver kube-controller-manager
}

case ${1-} in
go) install_go ;;
test)
  install_sdks
  install_schemathesis
  install_checkers
  install_registry
  install_seaweedfs
  install_etcd
  has nft || apt_install nftables
  ;;
slow)
  install_harbor
  has fio || apt_install fio
  scripts/tools.sh peers
  install_deploy
  ;;
peers)
  install_peer nginx
  install_peer haproxy
  ;;
deploy) install_deploy ;;
lab) install_lab ;;
*)
  echo "usage: $0 go|test|slow|peers|deploy|lab" >&2
  exit 2
  ;;
esac
