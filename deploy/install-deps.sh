#!/bin/bash
# Installs the system packages that are missing, on Debian 12 or Ubuntu 24.04. It removes none.
#
#   deploy/install-deps.sh                  what building and running need
#   deploy/install-deps.sh --tests          also what the tests and linters need
#   deploy/install-deps.sh --list [--tests] prints the names and installs nothing
set -euo pipefail

build_packages=(
    build-essential
    cmake
    file
    ninja-build
    pkg-config
    protobuf-c-compiler
    protobuf-compiler
    libevent-dev
    libgrpc-dev
    libibverbs-dev
    libjansson-dev
    libmicrohttpd-dev
    libprotobuf-c-dev
    libprotobuf-dev
    libssl-dev
    libucx-dev
    libxxhash-dev
    ibverbs-providers
)

test_packages=(
    clang
    clang-format-14
    clang-tidy-14
    libclang-rt-dev
    libcmocka-dev
    curl
    git
    iproute2
    buildah
    debootstrap
    kmod
    qemu-system-x86
    openssl
    python3
    python3-venv
    shellcheck
)

fail() {
    echo "install-deps: $*" >&2
    exit 1
}

packages=("${build_packages[@]}")
list_only=false
for argument in "$@"; do
    case $argument in
    --tests) packages+=("${test_packages[@]}") ;;
    --list) list_only=true ;;
    *) fail "unknown argument '$argument'; use --tests or --list" ;;
    esac
done

if $list_only; then
    printf '%s\n' "${packages[@]}"
    exit
fi

command -v dpkg-query >/dev/null ||
    fail "this needs Debian or Ubuntu; elsewhere, install the equivalents of: ${packages[*]}"

installed=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}\n')
missing=()
for package in "${packages[@]}"; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
done
if ((${#missing[@]} == 0)); then
    exit
fi

as_root=()
if ((EUID != 0)); then
    command -v sudo >/dev/null ||
        fail "there is no sudo, so run '$(realpath "$0")${*:+ $*}' as root first, for: ${missing[*]}"
    as_root=(sudo)
fi

echo "install-deps: installing ${missing[*]}" >&2
# Unattended, Ubuntu would restart the services that use an upgraded library.
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l
    apt-get -qq -o DPkg::Lock::Timeout=300)
# One broken third-party source fails the update but need not stop the install.
"${apt[@]}" update || echo "install-deps: apt-get update failed; trying the lists at hand" >&2
"${apt[@]}" install --yes --no-remove --no-install-recommends "${missing[@]}" ||
    fail "apt-get failed, and removed nothing; to see why: apt-get -s install ${missing[*]}"
