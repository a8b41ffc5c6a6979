# Sourced by the other scripts: makes a virtual environment, by default .venv in the checkout, and
# enters it. A torch that this Python already has is used as it is.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=${FGAN_VENV:-$root/.venv}
[ -x "$environment/bin/python" ] || python3 -m venv --system-site-packages "$environment"
source "$environment/bin/activate"
# With torch in place first, the build does not have to unpack a second copy for itself.
python -m pip install --quiet "${FGAN_TORCH:-torch>=2.11}"
