#!/usr/bin/env bash
# Runs eov on Cloud TPU slices, as a queued resource.
#
#   launch/tpu.sh [--dry-run] VERB [ARGUMENTS OF eov]
#
#   create    request the slices; they are billed from when they are active
#   install   copy this checkout to every worker, and install it
#   run ...   start `eov ... --distributed` on every worker
#   keep ...  create, install and run; after each preemption, delete and do it again; return when the job ends
#   status    print the state of the request
#   logs      follow the log of worker WORKER (0) of slice NODE (0)
#   stop      send SIGTERM to the job, and wait for its checkpoint
#   delete    release the slices
#
# Environment: NAME, PROJECT, ZONE; to create, TYPE (such as v5e-64) and optionally SLICES (1),
# SPOT (1; 0 for on demand), RUNTIME and SERVICE_ACCOUNT; POLL_SECONDS (60) for keep.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

resource() {
  need PROJECT ZONE
  perform gcloud compute tpus queued-resources "$@" --project="$PROJECT" --zone="$ZONE"
}

on_all_workers() {
  resource ssh "$NAME" --node=all --worker=all --command="$1"
}

verb_create() {
  need TYPE
  local runtime=${RUNTIME:-} accelerator=${TYPE/#v5e-/v5litepod-} options=(--node-id="$NAME")
  case $accelerator in
    v4-*) : "${runtime:=tpu-ubuntu2204-base}" ;;
    v5litepod-*) : "${runtime:=v2-alpha-tpuv5-lite}" ;;
    v5p-*) : "${runtime:=v2-alpha-tpuv5}" ;;
    v6e-*) : "${runtime:=v2-alpha-tpuv6e}" ;;
    *) fail "TYPE must be v4-N, v5e-N, v5p-N or v6e-N, not '$TYPE'" ;;
  esac
  ((SLICES == 1)) || options=(--node-count="$SLICES" --node-prefix="$NAME")
  [[ ${SPOT:-1} == 0 ]] || options+=(--spot)
  [[ -z ${SERVICE_ACCOUNT:-} ]] || options+=(--service-account="$SERVICE_ACCOUNT")
  resource create "$NAME" --accelerator-type="$accelerator" --runtime-version="$runtime" "${options[@]}"
}

# Made once, so that `keep` installs the same code after every preemption.
make_archive() {
  ARCHIVE=$(mktemp)
  trap 'rm -f "$ARCHIVE"' EXIT
  perform tar -czf "$ARCHIVE" --exclude=__pycache__ pyproject.toml README.md eov_jax configs
}

# The workers' own Python is too old, so uv fetches one.
install_archive() {
  resource scp "$ARCHIVE" "$NAME:eov.tar.gz" --node=all --worker=all &&
    on_all_workers "rm -rf eov/source && mkdir -p eov/source && tar -xzf eov.tar.gz -C eov/source && cd eov &&
python3 -m pip install --quiet --user uv && { test -d venv || python3 -m uv venv --python 3.12 venv; } &&
python3 -m uv pip install --quiet --python venv/bin/python --editable source 'jax[tpu]<0.13' 'etils[epath-gcs]'"
}

verb_install() {
  make_archive
  install_archive
}

# As a service the job outlives the SSH session, and gets SIGTERM when its machine shuts down.
verb_run() {
  local job
  job="exec ../venv/bin/eov $(quoted "$@") --distributed >>../log 2>&1"
  on_all_workers "if systemctl show eov --property=SubState | grep -q running; then
echo 'a job is running: stop it first' >&2; exit 1; fi
sudo systemctl stop eov 2>/dev/null; sudo systemctl reset-failed eov 2>/dev/null
printf '%s\\n' $(quoted "$job") >eov/job.sh &&
sudo systemd-run --unit=eov --remain-after-exit --uid=\"\$USER\" --working-directory=\"\$HOME/eov/source\" \\
--property=After=network-online.target --property=TimeoutStopSec=900 \\
--property=LimitNOFILE=1048576 --property=LimitMEMLOCK=infinity /bin/sh ../job.sh"
}

verb_status() {
  resource describe "$NAME" --format='value(state.state)'
}

verb_logs() {
  resource ssh "$NAME" --node="${NODE:-0}" --worker="${WORKER:-0}" --command='tail -n 100 -F eov/log'
}

verb_stop() {
  on_all_workers 'sudo systemctl stop eov'
}

verb_delete() {
  resource delete "$NAME" --force --quiet
}

job_state() {
  resource ssh "$NAME" --command='systemctl show eov --property=SubState --value'
}

verb_keep() {
  need PROJECT ZONE TYPE
  make_archive
  if $DRY_RUN; then
    verb_create && install_archive && verb_run "$@"
    echo '# After each preemption this, and then the above again:'
    verb_delete
    return
  fi
  local state started=false troubles=0 billed="the slices are billed until: $0 delete"
  if ! state=$(verb_status 2>&1); then
    [[ $state == *NOT_FOUND* ]] || fail "$state"
    verb_create
  fi
  # A preemption looks like a failed job until the request's state follows, so trouble has to last.
  while ((troubles < 10)); do
    state=$(verb_status) || state=unreachable
    case $state in
      ACTIVE) state=$(job_state) || state=unreachable ;;
      SUSPENDED)
        echo 'preempted: requesting the slices again' >&2
        verb_delete
        verb_create
        started=false
        ;;
      FAILED | DELETING) fail "the request is $state" ;;
    esac
    case $started,$state in
      true,exited)
        echo "the job has finished; $billed" >&2
        return
        ;;
      true,dead) fail "the job was stopped; $billed" ;;
      false,dead | false,exited | false,failed)
        if install_archive && verb_run "$@"; then started=true; else troubles=$((troubles + 1)); fi
        ;;
      *,running) started=true troubles=0 ;;
      *,failed | *,unreachable) troubles=$((troubles + 1)) ;;
      *) troubles=0 ;;
    esac
    sleep "${POLL_SECONDS:-60}"
  done
  fail "the job is not running (state: $state): see $0 logs; $billed"
}

dispatch "$@"
