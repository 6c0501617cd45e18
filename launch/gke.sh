#!/usr/bin/env bash
# Runs eov on the TPU node pools of a GKE cluster, as a JobSet that restarts after preemption.
#
#   launch/gke.sh [--dry-run] VERB [ARGUMENTS OF eov]
#
#   build     build launch/Dockerfile as IMAGE, and push it
#   run ...   submit `eov ... --distributed`; the dry run prints the manifest
#   logs      follow the first worker of each slice
#   delete    remove the job, which first saves a checkpoint
#
# Environment: NAME, IMAGE; to run, ACCELERATOR (such as tpu-v5-lite-podslice) and TOPOLOGY (such as 8x8), and
# optionally SLICES (1) and SERVICE_ACCOUNT (default). Nodes have four chips each.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

json_string() {
  local text=$1 backslash=\\
  text=${text//"$backslash"/"$backslash$backslash"}
  text=${text//\"/"$backslash"\"}
  printf '"%s"' "${text//$'\n'/"$backslash"n}"
}

manifest() {
  local word arguments='' hosts=$((${TOPOLOGY//x/*} / 4))
  # Kubernetes expands $(NAME) in arguments unless the dollar is doubled.
  for word; do arguments+="$(json_string "${word//\$/\$\$}"), "; done
  cat <<YAML
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: "$NAME"
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 100
  replicatedJobs:
    - name: slice
      replicas: $SLICES
      template:
        spec:
          parallelism: $hosts
          completions: $hosts
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 900
              serviceAccountName: $(json_string "${SERVICE_ACCOUNT:-default}")
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: $(json_string "$ACCELERATOR")
                cloud.google.com/gke-tpu-topology: "$TOPOLOGY"
              containers:
                - name: eov
                  image: $(json_string "$IMAGE")
                  args: [$arguments"--distributed"]
                  ports: [{containerPort: 8471}, {containerPort: 8080}, {containerPort: 8482}]
                  resources:
                    limits:
                      google.com/tpu: 4
YAML
}

verb_build() {
  need IMAGE
  perform docker build --platform=linux/amd64 --file=launch/Dockerfile --tag="$IMAGE" .
  perform docker push "$IMAGE"
}

verb_run() {
  need IMAGE ACCELERATOR TOPOLOGY
  [[ $TOPOLOGY =~ ^[1-9][0-9]*(x[1-9][0-9]*){1,2}$ ]] || fail "TOPOLOGY must be like 8x8 or 4x4x4, not '$TOPOLOGY'"
  ((${TOPOLOGY//x/*} % 4 == 0)) || fail "TOPOLOGY $TOPOLOGY is not a whole number of four-chip nodes"
  if $DRY_RUN; then manifest "$@"; else manifest "$@" | kubectl create --filename=-; fi
}

verb_logs() {
  perform kubectl logs --follow --prefix --tail=100 --max-log-requests="$SLICES" \
    --selector="jobset.sigs.k8s.io/jobset-name=$NAME,batch.kubernetes.io/job-completion-index=0"
}

verb_delete() {
  perform kubectl delete jobset "$NAME"
}

dispatch "$@"
