#!/usr/bin/env bash
# What `ray up` runs on each machine, in the folder to which it has copied the wheel and the settings.
set -euo pipefail
cd "$(dirname "$0")"
export PATH="$PWD/venv/bin:$PATH:/usr/sbin"

# Further arguments are further packages.
install() {
    [[ -d venv ]] || python3 -m venv venv
    pip uninstall --yes --quiet tokenyard  # or a new wheel of the same version would be passed over
    # The wheel that was built last: those of other releases stay in the folder.
    pip install --constraint constraints.txt "$(ls -t dist/*.whl | head -n 1)" "$@"
    # `ray down` and `ray exec` expect ray on the PATH.
    local line="export PATH=\"$PWD/venv/bin:\$PATH\""
    grep -qsxF "$line" ~/.bashrc || echo "$line" >> ~/.bashrc
}

# The arguments are those of `ray start`.
node() {
    stop
    read_settings
    tokenyard node "$@"
}

# The router, the frontends and the supervisor, which outlive this SSH session.
serve() {
    read_settings
    : "${TOKENYARD_API_KEY:?is not in deploy/.env, and the API would be open to the whole network}"
    start-stop-daemon --start --background --make-pidfile --pidfile "$PWD/serve.pid" --name tokenyard \
        --output "$PWD/serve.log" --startas "$PWD/venv/bin/tokenyard" -- serve --ray-address=auto --host=0.0.0.0 "$@"
}

# Open streams are finished first, for up to 300 s.
stop() {
    start-stop-daemon --stop --oknodo --quiet --pidfile "$PWD/serve.pid" --name tokenyard --retry 315
    ray stop
}

read_settings() {
    set -a
    source <(tr -d '\r' < settings.env)  # compose accepts Windows' line ends in this file too
    RAY_AUTH_TOKEN_PATH=~/.ray/auth_token  # the one that `ray up` ships, so that Ray's own commands work
    set +a
    unset OMP_NUM_THREADS  # `ray up` sets it to 1
    ulimit -n "$(ulimit -Hn)"
}

case "${1-}" in
    install | node | serve | stop) "$@" ;;
    *) echo "Usage: $0 install [PACKAGE...] | node RAY_START_FLAG... | serve [FLAG...] | stop" >&2 && exit 2 ;;
esac
