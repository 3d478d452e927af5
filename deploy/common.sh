# shellcheck shell=bash
# Sourced by the scripts beside it: fetches what a build needs and sets the build's variables.
# Downloads are kept in $MUSTER_CACHE.

NATS_VERSION=2.15.1
DUCKDB_VERSION=1.5.1
PROGRAMS=(muster musterd{,-accounting,-node} muster-keeper muster-mpi muster-relay muster-simulate sh5util)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${MUSTER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/muster}
target=${CARGO_TARGET_DIR:-$root/target}
cargo_flags=(--locked --manifest-path "$root/Cargo.toml")

say() { echo "muster: $*" >&2; }

die() {
    say "$@"
    exit 1
}

need_packages() {
    local package missing=() sudo=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    say "installing ${missing[*]}"
    {
        "${sudo[@]}" apt-get update -qq &&
            "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
                apt-get install -qq --no-install-recommends "${missing[@]}"
    } >&2 || die "could not install these packages, which need root: ${missing[*]}"
}

# Debian 12's nats-server cannot sync before it acknowledges; a later suite's build runs there.
nats_from_debian() {
    local work=$1 mirror
    # shellcheck disable=SC2016 # The variable is apt's.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') ||
        return 1
    mkdir -p "$work/lists/partial"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" >"$work/list"
    local apt=(apt-get -qq "-oDir::Etc::SourceList=$work/list" -oDir::Etc::SourceParts=-
        "-oDir::State::Lists=$work/lists" "-oDir::Cache=$work" "-oAPT::Sandbox::User=$(id -un)")
    (cd "$work" && "${apt[@]}" update && "${apt[@]}" download nats-server/forky) &&
        dpkg-deb --extract "$work"/nats-server_*.deb "$work/deb" &&
        "$work/deb/usr/sbin/nats-server" --version &&
        mv "$work/deb/usr/sbin/nats-server" "$cache/nats-server"
}

nats_from_makers() {
    local work=$1 name
    name=nats-server-v$NATS_VERSION-linux-$(dpkg --print-architecture)
    curl -fsSL "https://github.com/nats-io/nats-server/releases/download/v$NATS_VERSION/$name.tar.gz" |
        tar -xz -C "$work" && mv "$work/$name/nats-server" "$cache/nats-server"
}

duckdb_from_conda() {
    local work=$1
    command -v micromamba >/dev/null &&
        micromamba create -q -y -p "$work/conda" -c conda-forge "libduckdb=$DUCKDB_VERSION" &&
        mkdir "$work/lib" &&
        cp -L "$work"/conda/lib/{libduckdb.so,libicu{data,i18n,uc}.so.??,libstdc++.so.6,libgcc_s.so.1} "$work/lib" &&
        mv "$work/lib" "$duckdb"
}

duckdb_from_makers() {
    local work=$1 name
    name=libduckdb-linux-$(dpkg --print-architecture).zip
    curl -fsSL -o "$work/$name" "https://github.com/duckdb/duckdb/releases/download/v$DUCKDB_VERSION/$name" &&
        unzip -q "$work/$name" libduckdb.so -d "$work/unzipped" &&
        mv "$work/unzipped" "$duckdb"
}

set_up() {
    command -v cargo >/dev/null || die "cargo is not on PATH: install Rust first"
    need_packages build-essential pkg-config libhdf5-dev ca-certificates curl unzip
    mkdir -p "$cache"
    local work duckdb=$cache/duckdb-$DUCKDB_VERSION
    work=$(mktemp -d "$cache/download.XXXXXX")
    if [[ ! -x $cache/nats-server ]]; then
        say "fetching nats-server"
        { nats_from_debian "$work" || nats_from_makers "$work"; } >&2 ||
            die "could not fetch nats-server: put version 2.14 or later at $cache/nats-server"
    fi
    if [[ ! -d $duckdb ]]; then
        say "fetching DuckDB"
        { duckdb_from_conda "$work" || duckdb_from_makers "$work"; } >&2 ||
            say "found no prebuilt DuckDB: compiling it, which takes about 30 CPU-minutes"
    fi
    rm -rf "$work"
    if [[ -d $duckdb ]]; then
        export DUCKDB_LIB_DIR=$duckdb
        cargo_flags+=(--no-default-features)
    fi
}

# A real Prometheus and a real browser, for the tests that need them. The first is only unpacked, since its package
# starts a service. Ubuntu has no package of the second, and there its part of the tests is skipped.
find_observers() {
    local work
    if [[ ! -x $cache/prometheus ]]; then
        work=$(mktemp -d "$cache/download.XXXXXX")
        (cd "$work" && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb deb) >&2 ||
            die "could not fetch Prometheus"
        mv "$work/deb/usr/bin/prometheus" "$cache/prometheus"
        rm -rf "$work"
    fi
    export MUSTER_PROMETHEUS=$cache/prometheus
    if apt-cache show chromium-headless-shell >/dev/null 2>&1; then
        need_packages chromium-headless-shell
        export MUSTER_BROWSER=/usr/bin/chromium-headless-shell
    fi
}

# install_from DIRECTORY PREFIX LIBRARY...
install_from() {
    local built=$1 prefix=$2 name
    shift 2
    # `install` replaces a file instead of writing into it, so running daemons are not disturbed.
    install -D -t "$prefix/bin" "${PROGRAMS[@]/#/$built/}"
    install -D -t "$prefix/lib/muster" "$@"
    for name in $("$prefix/bin/muster" commands); do
        ln -sfn muster "$prefix/bin/$name"
    done
    "$prefix/bin/muster" manual "$prefix"
}

# install_into PREFIX PROFILE
install_into() {
    cargo build "${cargo_flags[@]}" --profile "$2" --workspace --bins
    install_from "$target/${2/#dev/debug}" "$1" "$cache/nats-server" ${DUCKDB_LIB_DIR:+"$DUCKDB_LIB_DIR"/*}
}
