#!/bin/bash
# Builds the Debian package, with the CUDA back end if nvcc is found, and puts it in FOLDER.
#
#   deploy/package.sh FOLDER
set -euo pipefail
folder=$(realpath --canonicalize-missing "${1:?usage: deploy/package.sh FOLDER}")
cd "$(dirname "$0")/.."

deploy/install-deps.sh
cmake -S . -B build-package
cmake --build build-package --parallel "$(nproc)"
(cd build-package && rm -f ./*.deb && cpack)
install -D --mode=644 --target-directory="$folder" build-package/*.deb
