# Sourced by the other scripts: where the checkout is, and how a missing program gets installed.
set -euo pipefail
shopt -s extglob
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv
# shellcheck disable=SC2034  # For the scripts that source this one.
SYSTEM_PATH=/usr/local/bin:/usr/bin:/bin

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }
step() { say "== $*" && "$@"; }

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

# need_npm_tools: what tests/support/needs.py looks for in .tools.
need_npm_tools() {
    local processor=x64
    [[ $(uname -m) != aarch64 ]] || processor=arm64
    need_npm_package pnpm pnpm@10.34.10
    need_npm_package husky husky@9.1.7
    need_npm_package mise "@jdxcode/mise-linux-$processor@2026.9.15"
}

# need_agents installs the five coding agents into .tools/agents, at the versions of
# conf/agents.txt or, with GATEWAYD_TEST_LATEST_AGENTS=1, at their latest.
need_agents() {
    local prefix=$root/.tools/agents wanted
    need_programs node:nodejs npm
    if ! node -e 'process.exit(Number(parseFloat(process.versions.node) < 22.19))'; then # As Pi asks.
        [[ -x $root/.tools/node/bin/node ]] || micromamba create --quiet --yes --always-copy \
            --prefix "$root/.tools/node" --override-channels --channel conda-forge nodejs=22 >&2
    else
        mkdir -p "$root/.tools/node/bin" && cp -uL "$(command -v node)" "$root/.tools/node/bin"
    fi
    export PATH=$root/.tools/node/bin:$PATH
    mapfile -t wanted < <(grep -v '^#' "$root/conf/agents.txt")
    if [[ -n ${GATEWAYD_TEST_LATEST_AGENTS:-} ]]; then
        wanted=("${wanted[@]/%@+([0-9.])/@latest}")
    elif [[ -f $prefix/.installed && $(<"$prefix/.installed") == "${wanted[*]}" ]]; then
        return
    fi
    say "Installing ${wanted[*]} into .tools/agents"
    npm install --prefix "$prefix" --ignore-scripts --no-audit --no-fund --loglevel error \
        "${wanted[@]}" >&2
    # These two choose their native program in an install script.
    npm rebuild --prefix "$prefix" @anthropic-ai/claude-code opencode-ai >&2
    npm ls --prefix "$prefix" >&2
    echo "${wanted[*]}" >"$prefix/.installed"
}

# need_linters installs those of conf/linters.txt into .tools/linters, for need_agents' Node.js.
need_linters() {
    local prefix=$root/.tools/linters wanted
    export PATH=$root/.tools/node/bin:$PATH
    mapfile -t wanted < <(grep -v '^#' "$root/conf/linters.txt")
    [[ -f $prefix/.installed && $(<"$prefix/.installed") == "${wanted[*]}" ]] && return
    say "Installing ${wanted[*]} into .tools/linters"
    npm install --prefix "$prefix" --ignore-scripts --no-audit --no-fund --loglevel error \
        --legacy-peer-deps "${wanted[@]}" >&2
    echo "${wanted[*]}" >"$prefix/.installed"
}

# need_semgrep CHECKOUT installs it into .tools, apart: it pins libraries that gatewayd uses too.
need_semgrep() {
    local prefix=$1/.tools/semgrep pins=$root/conf/constraints-semgrep.txt
    if cmp -s "$pins" "$prefix/.installed"; then return; fi
    say "Installing semgrep into .tools/semgrep"
    "$1/.venv/bin/python" -m venv --clear --without-pip "$prefix"
    "$1/.venv/bin/python" -m pip --python "$prefix/bin/python" install --quiet \
        --disable-pip-version-check --constraint "$pins" semgrep >&2
    cp "$pins" "$prefix/.installed"
}

# need_git_lfs unpacks it into .tools. To install Debian's package would change /etc/gitconfig.
need_git_lfs() {
    local prefix=$root/.tools/git-lfs
    if have git-lfs || [[ -x $prefix/usr/bin/git-lfs ]]; then return; fi
    have apt-get || { install_packages git-lfs && return; }
    say "Unpacking git-lfs into .tools/git-lfs"
    mkdir -p "$prefix" && cd "$prefix"
    ((EUID != 0)) || apt-get update -qq >&2 </dev/null || true
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" git-lfs >&2
    dpkg-deb --extract git-lfs_*.deb . && rm git-lfs_*.deb
}

# need_python_tools VENV installs those that the tests run, but gatewayd does not.
need_python_tools() {
    [[ -x $1/bin/uv && -x $1/bin/pre-commit ]] && return
    say "Installing uv and pre-commit"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --only-binary uv \
        --constraint "$root/conf/constraints.txt" uv pre-commit >&2
}

# copy_tools CHECKOUT FOLDER... gives a copy of the checkout those folders of .tools that exist.
copy_tools() {
    local tool
    mkdir -p "$1/.tools"
    for tool in "${@:2}"; do
        [[ ! -d $root/.tools/$tool ]] || cp -a "$root/.tools/$tool" "$1/.tools"
    done
}

# optionally WHAT COMMAND... goes on if the command fails, unless every test must run.
optionally() {
    # shellcheck disable=SC2016  # The inner shell expands them.
    "$BASH" -c 'source "$0"; "$@"' "$root/scripts/common.sh" "${@:2}" && return
    [[ -z ${GATEWAYD_TEST_EVERYTHING:-} ]] || die "the tests need $1"
    say "Going on without $1; the tests that need that are skipped."
}

# need_nss_systemd: the library is no program, and only Debian and its kin ship it apart.
need_nss_systemd() {
    compgen -G '/usr/lib*/libnss_systemd.so.2' >/dev/null ||
        compgen -G '/usr/lib/*/libnss_systemd.so.2' >/dev/null || install_packages libnss-systemd
}

# as_ordinary_user FOLDER [NAME=VALUE...] COMMAND... runs in FOLDER/checkout, with FOLDER/home.
# Root passes permission checks that users do not, so it gives the folder to user 65534.
as_ordinary_user() {
    local name variables=() become=()
    for name in $(compgen -e); do
        case $name in
        HF_HUB_CACHE) ;; # The caller's own folder.
        HF_HUB_* | HF_ENDPOINT | SSL_CERT_* | *_CA_BUNDLE | NODE_EXTRA_CA_CERTS | *_PROXY | *_proxy)
            variables+=("$name=${!name}") ;;
        esac
    done
    mkdir -p "$1/home"
    if [[ -n ${GATEWAYD_CONTRACTS:-} ]]; then
        [[ -d $1/contracts ]] || cp -rL "$GATEWAYD_CONTRACTS" "$1/contracts"
        variables+=("GATEWAYD_CONTRACTS=$1/contracts")
    fi
    if ((EUID == 0)); then
        need_programs setpriv:util-linux
        chown -hR 65534:65534 "$1"
        become=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    fi
    "${become[@]}" env -i -C "$1/checkout" "${variables[@]}" HOME="$1/home" LANG=C.UTF-8 \
        GATEWAYD_TEST_EVERYTHING="${GATEWAYD_TEST_EVERYTHING:-}" "${@:2}"
}
