# Sourced by the other scripts: makes a virtual environment, by default .venv in the checkout, and
# enters it. FGAN_VENV and FGAN_TORCH choose another folder and another torch.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=${FGAN_VENV:-$root/.venv}
[ -x "$environment/bin/python" ] || python3 -m venv "$environment"
source "$environment/bin/activate"
# With torch in place first, the build does not have to unpack a second copy for itself.
python -m pip install --quiet "${FGAN_TORCH:-torch>=2.11}"
