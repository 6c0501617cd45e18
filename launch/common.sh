# shellcheck shell=bash
# What tpu.sh and gke.sh share.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
DRY_RUN=false

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# The arguments as one line that a shell reads back unchanged.
quoted() {
  local word words=()
  for word; do
    [[ $word =~ ^[[:alnum:]_@%+=:,./-]+$ ]] || word=\'${word//\'/\'\\\'\'}\'
    words+=("$word")
  done
  printf '%s\n' "${words[*]}"
}

# Every command with an effect goes through here.
perform() {
  if $DRY_RUN; then quoted "$@"; else "$@"; fi
}

need() {
  local setting
  for setting; do
    [[ -n ${!setting:-} ]] || fail "set $setting in the environment; see $0 --help"
  done
}

# Calls the function verb_VERB. The help is the calling script's opening comment.
dispatch() {
  if [[ ${1:-} == --dry-run ]]; then
    DRY_RUN=true
    shift
  fi
  local verb=${1:---help} word
  if [[ $verb == --help ]]; then
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
    return
  fi
  declare -F "verb_$verb" >/dev/null || fail "unknown verb '$verb'; see $0 --help"
  shift
  for word; do
    [[ $word != --dry-run ]] || fail "--dry-run goes before the verb"
  done
  case $verb in
    run | keep) (($#)) || fail "$verb takes the arguments of eov, such as: train 2b --workdir gs://bucket/run" ;;
    *) (($# == 0)) || fail "$verb takes no arguments" ;;
  esac
  need NAME
  [[ $NAME =~ ^[a-z][a-z0-9-]*$ ]] || fail "NAME may hold lower-case letters, digits and hyphens, not '$NAME'"
  SLICES=${SLICES:-1}
  [[ $SLICES =~ ^[1-9][0-9]*$ ]] || fail "SLICES must be a positive number, not '$SLICES'"
  cd "$ROOT" || exit
  "verb_$verb" "$@"
}
