#!/usr/bin/env bash
# Installs the wheel and the last commit as a user would, outside the checkout and without a
# compiler, and runs the demo. It needs a package index, so `make test` leaves it out.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${1:?usage: tests/install.sh PYTHON}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export MLFLOW_DISABLE_TELEMETRY=true
# Python then compiles the modules that are used, once. pip would compile all that it installs.
unset PYTHONDONTWRITEBYTECODE

"$python" -m venv env
install() { env/bin/pip install --quiet --no-compile --disable-pip-version-check "$@"; }
install --only-binary :all: -c "$root/conf/pins/current.txt" "$(echo "$root"/dist/*.whl)[local]"
env/bin/dbx-lib demo
test -s runs/demo/predictions.png

env/bin/pip uninstall --quiet --yes dbx-lib
install "dbx-lib[local] @ git+file://localhost$root"  # pip 23 wants a host here
rm runs/demo/predictions.png
env/bin/dbx-lib demo  # finds the run finished, and draws it again
test -s runs/demo/predictions.png
env/bin/dbx-lib init recipe:pets_pspnet_small
env/bin/dbx-lib doctor
