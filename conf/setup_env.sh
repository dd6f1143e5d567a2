#!/usr/bin/env bash
# Builds the development environment in the folder given, from the pins in conf/pins.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:?usage: conf/setup_env.sh FOLDER [mpi]}
horovod_flags=(HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1)
cache=()

need() {
  "$1" "$2" >/dev/null 2>&1 && return
  echo "$3" >&2
  exit 1
}
need "${JAVA_HOME:+$JAVA_HOME/bin/}java" -version \
  "Spark needs Java 17: sudo apt-get install openjdk-17-jre-headless (macOS: brew install openjdk@17)"
need "${CXX:-c++}" --version \
  "Horovod needs a C++ compiler: sudo apt-get install build-essential (macOS: xcode-select --install)"
if [ "${2:-}" = mpi ]; then
  need mpicxx --version "This needs Open MPI: sudo apt-get install libopenmpi-dev openmpi-bin"
  horovod_flags=(HOROVOD_WITH_MPI=1 HOROVOD_WITHOUT_GLOO=1)
  cache=(--no-cache) # uv would take the Gloo build for this one, and the reverse
fi

uv=$(command -v uv || echo "$PWD/.uv/bin/uv")
if [ ! -x "$uv" ]; then
  python3 -m pip install --quiet --target .uv -r conf/pins/uv.txt
fi

[ -x "$venv/bin/python" ] || "$uv" venv --python 3.11 "$venv"
bin=$(cd "$venv/bin" && pwd)
# Without bytecode every worker spends three times as long importing TensorFlow.
install() { "$uv" pip install --python "$bin/python" --compile-bytecode --no-deps "$@"; }

install -r conf/pins/dbr15.txt
echo "Installing Horovod; the first build takes about five minutes." >&2
export PATH="$bin:$PATH" MAKEFLAGS="-j$(getconf _NPROCESSORS_ONLN)" "${horovod_flags[@]}" \
  HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1
install --no-build-isolation ${cache[@]+"${cache[@]}"} -r conf/pins/horovod.txt
install --no-build-isolation --editable .
