# Sourced by the other scripts: makes a virtual environment, by default .venv in the checkout, and
# enters it. FGAN_VENV and FGAN_TORCH choose another folder and another torch.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=${FGAN_VENV:-$root/.venv}
[ -x "$environment/bin/python" ] || python3 -m venv "$environment"
source "$environment/bin/activate"
# With torch in place first, the build does not have to unpack a second copy for itself.
python -m pip install --quiet "${FGAN_TORCH:-torch>=2.11}"

# install_package [EXTRAS]: compiles only if the sources, torch or the build's settings have changed.
install_package() {
  local stamp=$environment/fgan-ops.stamp state
  state=$(
    cd "$root"
    {
      find setup.py pyproject.toml CMakeLists.txt cmake csrc fgan_ops python/fgan_train \
        -name __pycache__ -prune -o -type f -exec cksum {} +
      python -m pip freeze | grep '^torch\b'
      env | grep -E '^(FGAN_OPS_|CUDACXX|CUDA_HOME|TORCH_CUDA_ARCH_LIST)' || true
    } | sort
  )
  if [ "$state" = "$(cat "$stamp" 2>/dev/null)" ] && python -m pip show --quiet fgan-ops; then
    python -m pip install --quiet "fgan-ops${1:-}"  # the installed copy's extras
  else
    python -m pip install "$root${1:-}"
    echo "$state" >"$stamp"
  fi
}
