#!/usr/bin/env bash
# Two prefill and two decode servers on this host, behind vLLM's own proxy on port 8000.
#
#   examples/vllm/serve.sh PROXY MODEL [flags of vllm serve]
#
# PROXY is tests/v1/kv_connector/nixl_integration/toy_proxy_server.py from vLLM's source.
# DEVICES has each server's CUDA_VISIBLE_DEVICES: "0 1 2 3", or "0,1 2,3 4,5 6,7" for TP 2.
# It runs until you stop it or one of the five ends.
set -euo pipefail

if [ $# -lt 2 ] || [ ! -f "$1" ]; then
  echo "usage: $0 PATH/TO/toy_proxy_server.py MODEL [flags of vllm serve]" >&2
  exit 2
fi
proxy=$1
shift
read -ra devices <<<"${DEVICES:-0 1 2 3}"
ports=(8100 8101 8200 8201)
roles=(kv_producer kv_producer kv_consumer kv_consumer)

# Longer than the proxy keeps a connection, or a server may close one just as it is reused.
export VLLM_HTTP_TIMEOUT_KEEP_ALIVE=${VLLM_HTTP_TIMEOUT_KEEP_ALIVE:-60}

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

for i in 0 1 2 3; do
  CUDA_VISIBLE_DEVICES=${devices[i]} vllm serve "$@" --host 127.0.0.1 --port "${ports[i]}" \
    --kv-transfer-config '{
      "kv_connector": "KVLinkConnector",
      "kv_connector_module_path": "kvlink.engines.vllm",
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

python "$proxy" --port 8000 \
  --prefiller-hosts 127.0.0.1 127.0.0.1 --prefiller-ports "${ports[@]:0:2}" \
  --decoder-hosts 127.0.0.1 127.0.0.1 --decoder-ports "${ports[@]:2:2}" &
wait -n
