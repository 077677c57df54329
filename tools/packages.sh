# shellcheck shell=bash
# Installs what is missing, for the other scripts, which source this from the project's root.

# Whether the Debian package PACKAGE is installed. With PACKAGE:COMMAND, that command from any source will do.
has_package() {
  if [[ $1 == *:* ]]; then
    command -v "${1#*:}" >/dev/null
  else
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
  fi
}

install_packages() {
  local package missing=() sudo=()
  for package in "$@"; do
    has_package "$package" || missing+=("${package%:*}")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt. Make sure that it has its equivalents of: ${missing[*]}" >&2
    return 0
  fi
  echo "Installing ${missing[*]}" >&2
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# Into .venv. pip leaves the network alone if they are there already.
install_wheels() {
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install --quiet --disable-pip-version-check "$@" >&2
}
