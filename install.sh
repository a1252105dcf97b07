#!/bin/sh
# Installs the metainfer command from a mirror of a release's files, and optionally runs it:
#
#     curl -fsSL MIRROR/install.sh | sh -s -- --mirror MIRROR up MODEL
#
# The script is enclosed in braces, so a truncated download runs nothing.
{
set -eu

usage() {
    cat <<'END'
Usage: install.sh --mirror URL [OPTIONS] [up ARGUMENTS...]

  --mirror URL    The address or directory with a release's files [default: METAINFER_MIRROR]
  --bin-dir DIR   The installation directory [default: /usr/local/bin if it is writable, or ~/.local/bin]
  --sha256 SUM    The archive's SHA-256, instead of the mirror's SHA256SUMS
  --gateway       Install the small build, which has no engine
  up ARGUMENTS    Then run `metainfer up` with these
END
}

# Stdout is left to `up`, whose JSON a script may be reading.
log() { printf '%s\n' "$*" >&2; }
fail() { log "error: $*"; exit 1; }
usage_error() { log "error: $*"; usage >&2; exit 2; }
has_command() { command -v "$1" >/dev/null 2>&1; }

# download NAME. The mirror's URL is never printed, as it may contain a password.
download() {
    if [ -d "$mirror" ]; then
        cp -- "$mirror/$1" "$staging/$1"
    elif has_command curl; then
        curl --fail --silent --show-error --location --globoff --retry 3 --connect-timeout 30 \
            --speed-limit 1 --speed-time 60 --output "$staging/$1" --url "$mirror/$1"
    elif has_command wget; then
        wget -q -T 60 -O "$staging/$1" -- "$mirror/$1"
    else
        fail "curl or wget is needed"
    fi </dev/null || fail "cannot get $1 from the mirror"
}

sha256() {
    if has_command sha256sum; then sha256sum
    elif has_command shasum; then shasum -a 256
    else fail "sha256sum or shasum is needed"
    fi
}

mirror=${METAINFER_MIRROR-} directory='' expected='' build=metainfer
while [ $# -gt 0 ]; do
    case $1 in
        --mirror=*) mirror=${1#*=} ;;
        --bin-dir=*) directory=${1#*=} ;;
        # An empty --sha256 must not fall back to the mirror's SHA256SUMS.
        --sha256=?*) expected=${1#*=} ;;
        --mirror | --bin-dir | --sha256)
            [ -n "${2-}" ] || usage_error "$1 needs a value"
            joined=$1=$2
            shift 2
            set -- "$joined" "$@"
            continue
            ;;
        --gateway) build=metainfer-gateway ;;
        -h | --help) usage; exit ;;
        up) break ;;
        *) usage_error "cannot use the argument $1" ;;
    esac
    shift
done

if [ ! -d "$mirror" ]; then
    mirror=$(printf '%s' "$mirror" | tr -d ' \t\r\n' | sed -e 's|/install\.sh$||' -e 's|/*$||')
    case $mirror in
        '') usage_error "--mirror must say where the release's files are" ;;
        *://*) ;;
        /* | .*) fail "the mirror's directory does not exist" ;;
        *) mirror=https://$mirror ;;
    esac
fi

case $(uname -s)-$(uname -m) in
    Linux-x86_64) platform=linux-x64 ;;
    Linux-aarch64 | Linux-arm64) platform=linux-arm64 ;;
    Darwin-arm64) platform=darwin-arm64 ;;
    *) fail "no release is built for $(uname -s) on $(uname -m); build it from source" ;;
esac
archive=$build-$platform.tar.gz

case $directory in
    '') if [ -w /usr/local/bin ]; then directory=/usr/local/bin; else directory=$HOME/.local/bin; fi ;;
    \~/*) directory=$HOME/${directory#??} ;;
    /*) ;;
    *) directory=$PWD/$directory ;;
esac
program=$directory/metainfer
[ ! -d "$program" ] || fail "$program is a directory"
# Staged in the destination directory, so that one atomic rename installs it, even while the old binary runs.
staging=$(mkdir -p "$directory" && mktemp -d "$directory/.metainfer-XXXXXX") ||
    fail "cannot write to $directory; give --bin-dir"
trap 'rm -rf "$staging"' EXIT
trap 'exit 1' HUP INT TERM

if [ -z "$expected" ]; then
    download SHA256SUMS
    expected=$(tr -d '\r*\357\273\277' <"$staging/SHA256SUMS" | awk -v name="$archive" '$2 == name { print $1; exit }')
    [ -n "$expected" ] || fail "the mirror's SHA256SUMS does not list $archive"
fi
expected=$(printf '%s' "$expected" | tr -d ' \t\r\n' | tr A-F a-f)
log "Downloading $archive"
download "$archive"
actual=$(sha256 <"$staging/$archive")
actual=${actual%% *}
[ "$actual" = "$expected" ] || fail "the SHA-256 of $archive is $actual, and should be $expected"

tar -xzOf - metainfer <"$staging/$archive" >"$staging/metainfer" || fail "cannot unpack metainfer from $archive"
chmod 755 "$staging/metainfer"
version=$("$staging/metainfer" --version </dev/null) || fail "the command does not run here; on Linux it needs glibc 2.28"
mv -f "$staging/metainfer" "$program"
rm -rf "$staging"
log "Installed $version as $program"
case :$PATH: in
    *:"$directory":*) ;;
    *) log "$directory is not on PATH" ;;
esac

[ $# = 0 ] || exec "$program" "$@"
}
