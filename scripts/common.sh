# Sourced by the other scripts: where the checkout is, and how a missing program gets installed.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# install_packages PACKAGE...
install_packages() {
    local sudo=() install answer
    if have apt-get; then install=(env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq)
    elif have dnf; then install=(dnf install -y)
    elif have pacman; then install=(pacman -S --needed --noconfirm)
    elif have zypper; then install=(zypper --non-interactive install)
    elif have apk; then install=(apk add)
    else die "found no package manager; install these and try again: $*"
    fi
    if ((EUID != 0)); then
        have sudo || die "found no sudo; install these as root and try again: $*"
        sudo=(sudo)
    fi
    if [[ -t 0 ]]; then
        read -rp "Run \`${sudo[*]:+sudo }${install[*]} $*\`? [Y/n] " answer || answer=n
        [[ $answer == "" || $answer == [Yy]* ]] || die "install these and try again: $*"
    fi
    say "Installing $*"
    if have apt-get; then
        # One broken source fails the update, yet the others may well hold the packages.
        "${sudo[@]}" apt-get update -qq >&2 </dev/null || true
    fi
    "${sudo[@]}" "${install[@]}" "$@" >&2 </dev/null || die "could not install: $*"
}

# need_programs PROGRAM[:PACKAGE]...
need_programs() {
    local each missing=()
    for each; do have "${each%:*}" || missing+=("${each#*:}"); done
    ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}

# need_npm_package FOLDER NAME@VERSION installs into .tools/FOLDER.
need_npm_package() {
    local prefix=$root/.tools/$1
    need_programs node:nodejs npm
    [[ -f $prefix/.installed && $(<"$prefix/.installed") == "$2" ]] && return
    say "Installing $2 into .tools/$1"
    npm install --prefix "$prefix" --ignore-scripts --no-audit --no-fund --loglevel error "$2" >&2
    echo "$2" >"$prefix/.installed"
}
