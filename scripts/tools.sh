# shellcheck shell=bash
# Installs the tools that the other scripts need. They source it.

# usage: install_once FOLDER COMMAND...
# The command fills the folder. It runs again, from nothing, if it has changed or was cut short.
install_once() {
  local stamp=$1/.installed-by
  [[ -f $stamp && $(<"$stamp") == "${*:2}" ]] && return
  rm -rf "$1"
  "${@:2}" >/dev/null
  echo "${*:2}" >"$stamp"
}

# usage: conda_packages FOLDER PACKAGE...
conda_packages() {
  install_once "$1" micromamba create -y -p "$1" -c conda-forge "${@:2}"
}

# usage: python_packages FOLDER PACKAGE...
python_packages() {
  install_once "$1" new_python "$@"
}

new_python() {
  python3 -m venv "$1"
  "$1/bin/python" -m pip install --quiet "${@:2}"
}

# usage: debian_packages PACKAGE...
debian_packages() {
  [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) == "$#" ]] && return
  as_root apt-get update -qq
  as_root apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

as_root() {
  if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi
}
