# A pod that is told to stop waits until the router has dropped it, and then serves the KV that it
# has lent. Only decoders may reach its workers, which listen on 7600 and up.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm, role: prefill}
  template:
    metadata:
      labels: {app: vllm, role: prefill}
    spec:
      terminationGracePeriodSeconds: 60
      containers:
        - name: vllm
          image: vllm-kvlink # vLLM's image, with kvlink installed in it
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8000
            - --tensor-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "KVLinkConnector", "kv_role": "kv_producer"}'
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
                command: [sh, -c, "sleep 15 && kvlink drain --all"]
          resources:
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: prefill
spec:
  podSelector:
    matchLabels: {app: vllm, role: prefill}
  ingress:
    - ports:
        - port: http
    - from:
        - podSelector:
            matchLabels: {app: vllm, role: decode}
      ports:
        - {port: 7600, endPort: 7615}
