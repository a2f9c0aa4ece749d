# Shared by the CI scripts. They need Python 3.11, 3.12 and 3.13, through pyenv or on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export JAX_PLATFORMS=cpu PIP_QUIET=1
# Python compiles only the modules that are used, which takes far less than pip's compiling all.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE
OLDEST_VERSIONS="jax==0.10.2 llvmlite==0.44.0"
NOT_RUN=77  # The status of a step that can't get its tool. It is Automake's for a skipped test.

# Prints a folder in which `python3` is the given version.
python_folder() {
  local version folder="$work/python$1"
  if version=$(pyenv latest "$1" 2>/dev/null); then
    echo "$(pyenv prefix "$version")/bin"
  else
    mkdir -p "$folder" && ln -sf "$(command -v "python$1")" "$folder/python3" && echo "$folder"
  fi
}

# Makes an environment called $1 with Python $2, and installs the other arguments in it.
environment() {
  "$(python_folder "$2")/python3" -m venv "$work/$1"
  "$work/$1/bin/pip" install "${@:3}"
}

announce() { echo "== [${SECONDS}s] $*"; }

# Runs the README's command that contains $1, with Python $2. It makes its own environment.
run_readme_command() {
  local command
  command=$(grep -m 1 "^python3 -m venv .*$1" README.md)
  rm -rf "$(cut -d ' ' -f 4 <<< "$command")" build
  PATH="$(python_folder "$2"):$PATH" bash -ec "$command"
}

# Runs the README's test command with Python $1, the versions in $2, and pytest's options in $3.
# pytest's header names the JAX that it finds.
run_readme_tests() {
  tr ' ' '\n' <<< "$2" > "$work/constraints.txt"
  PIP_CONSTRAINT="$work/constraints.txt" \
    PYTEST_ADDOPTS="--require-kernels ${3:-} ${PYTEST_ADDOPTS:-}" run_readme_command pytest "$1"
}

# Runs the named stages, or else all in the array `stages`, and prints how long each took. A stage
# is a function whose name is stage_ and then its own. With --list, it only prints their names.
run_stages() {
  local stage start status verdict failed=0 summary=()
  if [ "${1:-}" = --list ]; then
    printf '%s\n' "${stages[@]}"
    return
  fi
  [ "$#" -gt 0 ] || set -- "${stages[@]}"
  for stage in "$@"; do
    if ! declare -F "stage_$stage" > /dev/null; then
      echo "There is no stage '$stage'. The stages are: ${stages[*]}" >&2
      return 2
    fi
  done
  for stage in "$@"; do
    announce "Stage $stage"
    start=$SECONDS
    # Bash ignores -e in any command whose status is tested, so this can't use `if` or `||`.
    set +e
    (set -e; "stage_$stage")
    status=$?
    set -e
    case $status in
      0) verdict="passed" ;;
      "$NOT_RUN") verdict="was NOT RUN, for want of its tools," ;;
      *) verdict="FAILED" failed=1 ;;
    esac
    summary+=("$stage $verdict in $((SECONDS - start))s")
    announce "${summary[-1]}"
  done
  announce "Summary"
  printf '   %s\n' "${summary[@]}"
  return "$failed"
}
