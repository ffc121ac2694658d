#!/usr/bin/env bash
# Runs the Python and Node tests against a freshly built broker, in each of the layouts that --help describes.
set -euo pipefail
cd "$(dirname "$0")/.."

# The settings of the user's own broker, such as its data directory, must not reach those of the tests.
for name in "${!LEVERET_@}" "${!RABBITMQ_@}"; do
  [[ $name == LEVERET_BIN ]] || unset "$name"
done

declare -A pytest_folders=(
  [amqp]=tests/conformance/amqp
  [management]=tests/conformance/management
  [cluster]=tests/conformance/cluster
  [streams]=tests/conformance/streams
  [links]=tests/conformance/links
  [tokens]=tests/conformance/tokens
  [oauth]=tests/oauth
  [api]=tests/management
  [peers]=tests/cluster
  [ops]=tests/ops
  [python]=tests/python
)
all_parts=(amqp management streams links tokens oauth cluster peers api python node ops console)
# These start all the brokers that they need.
own_brokers=(links tokens oauth cluster peers)
# Only these run in the layout `nodes`.
through_a_node=(amqp management streams)
# Only this one runs in the layout `mirrored`.
on_mirrors=amqp
# These would be the same in every layout.
only_in_one=(peers console)
# These have the machine to themselves: the first two have cases with short timers, and Chromium takes two cores.
alone=(amqp management console)
# All other runs share this many lanes. They mostly wait, and none has an upper bound on a time but a generous timeout.
lanes=3
# Two runs of this part must not overlap, since it fills /dev/shm. It is also the longest, so it starts first.
in_turn=python

is_one_of() {
  [[ " ${*:2} " == *" $1 "* ]]
}

usage() {
  cat <<USAGE
usage: tests/run-clients.sh [LAYOUT...] [PART...] [-- PYTEST_ARGUMENT...]

  LAYOUT  all by default
    one       one reactor
    two       two reactors, with every queue on another one than the connection that declared it
    nodes     one node of three, with every queue on the next node; for ${through_a_node[*]}
    mirrored  the same, with queues that are durable and have a member on each node; for $on_mirrors
  PART    any of: ${all_parts[*]}; all by default

Set LEVERET_BIN to test that binary and build none. Example:
  tests/run-clients.sh two amqp -- core/test_prefetch.py -x
USAGE
}

layouts=() parts=()
while (($#)); do
  case $1 in
    one | two | nodes | mirrored) layouts+=("$1") ;;
    --) shift && break ;;
    -h | --help) usage && exit ;;
    *)
      is_one_of "$1" "${all_parts[@]}" || { echo "no such part: $1" && usage && exit 2; } >&2
      parts+=("$1")
      ;;
  esac
  shift
done
pytest_arguments=("$@")
((${#layouts[@]})) || layouts=(one two nodes mirrored)
((${#parts[@]})) || parts=("${all_parts[@]}")

# A run is a layout and a part.
runs_alone=() runs_in_turn=() other_runs=()
for layout in "${layouts[@]}"; do
  for part in "${parts[@]}"; do
    if [[ $layout == mirrored ]]; then
      [[ $part != "$on_mirrors" ]] || runs_alone+=("$layout-$part")
    elif [[ $layout == nodes ]] && ! is_one_of "$part" "${through_a_node[@]}"; then
      continue
    elif [[ $layout != one ]] && is_one_of "$part" "${only_in_one[@]}"; then
      continue
    elif is_one_of "$part" "${alone[@]}"; then
      runs_alone+=("$layout-$part")
    elif [[ $part == "$in_turn" ]]; then
      runs_in_turn+=("$layout-$part")
    else
      other_runs+=("$layout-$part")
    fi
  done
done
if ((${#runs_alone[@]} + ${#runs_in_turn[@]} + ${#other_runs[@]} == 0)); then
  echo "nothing to run: --help says which parts each layout is for, and these are only for the layout one: ${only_in_one[*]}" >&2
  exit 2
fi

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
venv=$target/venv

# Each installation keeps a copy of the list that it came from, and is redone when that differs.
install_clients() {
  if ! cmp -s tests/requirements.txt "$venv/requirements.txt"; then
    python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --requirement tests/requirements.txt
    cp tests/requirements.txt "$venv/"
  fi
  for part in node console; do
    if is_one_of "$part" "${parts[@]}" && ! cmp -s "tests/$part"/{,node_modules/}package-lock.json; then
      npm ci --prefix "tests/$part"
      cp "tests/$part"/{,node_modules/}package-lock.json
    fi
  done
}

# Tests that need a broker of their own start LEVERET_BIN with the same cores and placement.
choose_layout() {
  unset LEVERET_PLACEMENT AMQP_MIRRORS_URL
  export LEVERET_CORES=
  if [[ $1 == two ]]; then
    export LEVERET_PLACEMENT=remote
    LEVERET_CORES=$(python3 -c 'import os; cores = os.sched_getaffinity(0); print(min(cores), max(cores), sep=",")')
  fi
}

start_broker() {
  local home=$scratch/$1 announcement
  mkdir -p "$home"
  mkfifo "$home/stdout"
  XDG_DATA_HOME=$home "$LEVERET_BIN" --amqp 127.0.0.1:0 ${LEVERET_CORES:+--cores "$LEVERET_CORES"} >"$home/stdout" 2>"$scratch/log-$1" &
  broker=$!
  exec 3<"$home/stdout"
  if ! read -r -t 60 -u 3 announcement || [[ ! $announcement =~ amqp://(127\.0\.0\.1:[0-9]+) ]]; then
    cat "$scratch/log-$1" >&2
    echo "the broker did not start" >&2
    exit 1
  fi
  export AMQP_URL=amqp://guest:guest@${BASH_REMATCH[1]}/%2F
  read -r -t 60 -u 3 announcement
  export MANAGEMENT_URL=http://guest:guest@${announcement##*http://}
}

start_nodes() {
  mkfifo "$scratch/$1"
  "$venv/bin/python" tests/conformance/cluster/serve.py "$2" >"$scratch/$1" &
  broker=$!
  exec 3<"$scratch/$1"
  if ! read -r -t 180 -u 3 AMQP_URL || ! read -r -t 60 -u 3 MANAGEMENT_URL; then
    echo "the nodes did not start" >&2
    exit 1
  fi
  export AMQP_URL MANAGEMENT_URL
  [[ $2 != mirrored ]] || export AMQP_MIRRORS_URL=$MANAGEMENT_URL
}

# Fails if the broker has died, or does not stop cleanly.
stop_broker() {
  local pid=$broker
  broker=
  kill "$pid" && wait "$pid"
}

run_part() {
  local layout=$1 part=$2 left_out=()
  if [[ $part == node || $part == console ]]; then
    node --test --test-reporter=spec --test-concurrency=1 "tests/$part"/*.test.js
    return
  fi
  if [[ $layout == nodes ]]; then
    mapfile -t left_out < <(sed -n "s|^$part/\([^ ]*\) .*|--deselect=\1|p" tests/conformance/left-out.txt)
  fi
  # Pytest cuts the line that gives a failure's cause to the width of the terminal.
  (cd "${pytest_folders[$part]}" && COLUMNS=${COLUMNS:-200} "$venv/bin/python" -m pytest --quiet "${left_out[@]}" "${pytest_arguments[@]}")
}

# Shows the end of the shared broker's log, and keeps the names of the failed tests for the end of all output.
note_failure() {
  local run=$1 what=$2
  [[ ! -e $scratch/log-$run ]] || tail -n 50 "$scratch/log-$run"
  {
    echo "FAILED: $what"
    grep -aE -m 10 '^(FAILED|ERROR) |^ *✖ ' "$scratch/output-$run" || true
  } >>"$scratch/failures"
}

# Carries out each of some runs that no other lane has taken, and adds those that fail to a file. It needs a subshell of its own.
run_lane() {
  local run layout part
  broker=
  # Only SIGTERM lets serve.py take its nodes along.
  trap '[[ -z $broker ]] || kill "$broker"' EXIT
  for run in "$@"; do
    mkdir "$scratch/taken-$run" 2>/dev/null || continue
    layout=${run%-*} part=${run#*-}
    echo "== $part, layout: $layout"
    choose_layout "$layout"
    if [[ $layout == nodes || $layout == mirrored ]]; then
      start_nodes "$run" "$layout"
    elif ! is_one_of "$part" "${own_brokers[@]}"; then
      start_broker "$run"
    fi
    run_part "$layout" "$part" | tee "$scratch/output-$run" || note_failure "$run" "$part, layout: $layout"
    [[ -z $broker ]] || stop_broker || note_failure "$run" "the broker's exit after $part, layout: $layout"
  done
}

install_clients
if [[ -z ${LEVERET_BIN:-} ]]; then
  # There are no examples. Asking for them makes cargo choose the same features as `cargo test`, so they share a build.
  cargo build --bin leveret --examples
  LEVERET_BIN=$target/debug/leveret
fi
LEVERET_BIN=$(realpath "$LEVERET_BIN")
export LEVERET_BIN

scratch=$(mktemp -d)
# The process group of each lane that runs in the background, by the lane's number.
declare -A beside=()
trap '((${#beside[@]} == 0)) || kill -- "${beside[@]/#/-}"; rm -rf "$scratch"' EXIT

(run_lane "${runs_alone[@]}")
if ((${#runs_in_turn[@]} + ${#other_runs[@]} > 1)); then
  # Job control gives each lane a process group, so that an early exit can stop all that it has started.
  set -m
  for ((lane = 2; lane <= lanes; lane++)); do
    run_lane "${other_runs[@]}" </dev/null >"$scratch/lane-$lane" 2>&1 &
    beside[$lane]=$!
  done
  set +m
fi
(run_lane "${runs_in_turn[@]}" "${other_runs[@]}")
for lane in "${!beside[@]}"; do
  wait "${beside[$lane]}" || echo "FAILED: a broker of lane $lane did not start" >>"$scratch/failures"
  unset "beside[$lane]"
  cat "$scratch/lane-$lane"
done

if [[ -e $scratch/failures ]]; then
  cat "$scratch/failures" >&2
  exit 1
fi
