# A pod that is told to stop waits until the router has dropped it, and then finishes its requests.
# Its daemons are not drained, since requests that are still queued have yet to pull.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm, role: decode}
  template:
    metadata:
      labels: {app: vllm, role: decode}
    spec:
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm-kvlink # vLLM's image, with kvlink installed in it
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8000
            - --tensor-parallel-size=2
            - --shutdown-timeout=120
            - '--kv-transfer-config={"kv_connector": "KVLinkConnector", "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}'
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: KVLINK_LISTEN, value: "0.0.0.0:7600"}
            - name: KVLINK_SECRET
              valueFrom:
                secretKeyRef: {name: kvlink, key: secret}
            - name: KVLINK_SECOND_SECRET
              valueFrom:
                secretKeyRef: {name: kvlink, key: second, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            exec:
              command: [kvlink, check, --ready]
            periodSeconds: 5
            timeoutSeconds: 10
          lifecycle:
            preStop:
              exec:
                command: [sleep, "15"]
          resources:
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
