#!/usr/bin/env bash
# Two prefill and two decode servers on this host, behind vllm-router on port 8000.
#
#   examples/vllm/serve.sh MODEL [flags of vllm serve]
#
# DEVICES has each server's CUDA_VISIBLE_DEVICES: "0 1 2 3", or "0,1 2,3 4,5 6,7" for TP 2.
# It runs until you stop it or one of the five ends.
set -euo pipefail

if [ $# -lt 1 ]; then
  echo "usage: $0 MODEL [flags of vllm serve]" >&2
  exit 2
fi
read -ra devices <<<"${DEVICES-0 1 2 3}"
ports=(8100 8101 8200 8201)
roles=(kv_producer kv_producer kv_consumer kv_consumer)

# Longer than the router keeps a connection, or a server may close one just as it is reused.
export VLLM_HTTP_TIMEOUT_KEEP_ALIVE=${VLLM_HTTP_TIMEOUT_KEEP_ALIVE:-120}

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

for i in 0 1 2 3; do
  CUDA_VISIBLE_DEVICES=${devices[i]-} vllm serve "$@" --host 127.0.0.1 --port "${ports[i]}" \
    --kv-transfer-config '{
      "kv_connector": "KVLinkConnector",
      "kv_role": "'"${roles[i]}"'",
      "kv_load_failure_policy": "recompute"
    }' &
done

for port in "${ports[@]}"; do
  until curl --silent --fail --noproxy '*' "http://127.0.0.1:$port/health"; do
    [ "$(jobs -pr | wc -l)" = 4 ] || { echo "$0: a server has failed to start" >&2; exit 1; }
    sleep 1
  done
done

vllm-router --port 8000 --vllm-pd-disaggregation --policy round_robin \
  --prefill http://127.0.0.1:8100 --prefill http://127.0.0.1:8101 \
  --decode http://127.0.0.1:8200 --decode http://127.0.0.1:8201 &
wait -n
