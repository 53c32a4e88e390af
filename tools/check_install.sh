#!/usr/bin/env bash
# Installs gradplan as a user would, into a clean environment outside the checkout, and uses it there.
#
#   tools/check_install.sh wheel|git TORCH_VERSION [TEST_FILE...]
#
# A wheel is of the working tree, and git gives what is committed.
set -euo pipefail
route=$1 torch=$2
shift 2
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

python3 -m venv env
export PATH="$folder/env/bin:/usr/local/bin:/usr/bin:/bin"
mapfile -t pins < <(grep -E '^(numpy|transformers|peft|accelerate|pytest)==' "$checkout/requirements-dev.txt")
pip install --quiet --no-compile "torch==$torch" "${pins[@]}"

case $route in
  wheel)
    pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
    pip install --quiet dist/gradplan-*.whl
    ;;
  git) pip install --quiet "git+file://$checkout" ;;
  *) echo "The route must be wheel or git, not '$route'." >&2 && exit 2 ;;
esac

cp -r "$checkout/examples" "$checkout/tests" "$checkout/tools" "$checkout/pyproject.toml" .
test -f env/lib/*/site-packages/gradplan/py.typed
python examples/demo.py --steps=10
gradplan-archive --version
gradplan plan tests/golden/cli/model.py:pair -o pair.plan
gradplan verify pair.plan tests/golden/cli/model.py:pair
(($# == 0)) || pytest -q "$@"
echo "gradplan works from a $route install, with torch $torch."
