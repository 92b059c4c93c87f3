#!/bin/bash
# The part that both images share: installs the package that is in /package.
set -euo pipefail

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    /package/deltad_*.deb ca-certificates libcap2-bin
rm -rf /var/lib/apt/lists/* /package

# A container's capabilities reach a non-root process only through a file that has them. This copy
# can pass on IPC_LOCK, for RDMA, and only where the container was granted it.
install -D /usr/bin/setpriv /usr/libexec/deltad/setpriv
setcap cap_ipc_lock=p /usr/libexec/deltad/setpriv
install --directory --owner=65532 --group=65532 /var/lib/deltad
