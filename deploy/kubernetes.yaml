# DeepSeek-V3 on 8xH100 nodes: a prefill server on two, a decode server on four, and SGLang's router in front.
#
# It expects:
#   - the image of deploy/Dockerfile, as sglang-ep
#   - the LeaderWorkerSet controller, which restarts a server's nodes together
#   - a volume claim `models` that has the checkpoint in DeepSeek-V3/
#   - a volume claim `sglang-state` that all nodes can write to, for each pod's placement and compiled kernels
#   - kubectl create secret generic sglang-ep --from-literal=SGLANG_ADMIN_API_KEY=...
#   - RDMA devices under the resource name rdma/ib; change that to your device plugin's
#
# The servers start as SGLang's EPLB would serve. Under traffic, `sglang-ep trial http://router:8000 --keep-faster`
# measures the gain on both. To keep it over a restart, take --ep-mode out.
apiVersion: v1
kind: List
items:
  - apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    metadata: {name: prefill}
    spec:
      replicas: 1
      leaderWorkerTemplate:
        size: 2
        restartPolicy: RecreateGroupOnPodRestart
        workerTemplate:
          metadata:
            labels: {app: prefill}
            annotations: &scraped {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
          spec:
            volumes: &volumes
              - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
              - {name: state, persistentVolumeClaim: {claimName: sglang-state}}
              - {name: tmp, emptyDir: {}}
              - {name: shm, emptyDir: {medium: Memory}}
            containers:
              - &server
                name: sglang
                image: sglang-ep
                command: [python3, -m, sglang.launch_server]
                args:
                  - --model-path=/models/DeepSeek-V3
                  - --host=0.0.0.0
                  - --admin-api-key=$(SGLANG_ADMIN_API_KEY)
                  - --tp=16
                  - --attn-dp-size=16
                  - --nnodes=2
                  - --node-rank=$(NODE_RANK)
                  - --dist-init-addr=prefill-0.prefill:5757
                  - --disaggregation-mode=prefill
                  - --mem-fraction-static=0.85
                  - --chunked-prefill-size=65536
                  - --moe-a2a-backend=deepep
                  - --moe-runner-backend=deep_gemm
                  - --deepep-mode=normal
                  - --ep-num-redundant-experts=32
                  - --load-balance-method=balanced
                  - --enable-eplb
                  - --eplb-algorithm=incremental
                  - --enable-waterfill
                  - --eplb-save-placement=/state/live.json
                  - --init-expert-location=/state/live.json
                  - --enable-metrics
                  - --ep-mode=baseline
                env:
                  # DeepGEMM, Triton and FlashInfer compile into the home folder.
                  - {name: HOME, value: /state}
                  - name: POD
                    valueFrom:
                      fieldRef: {fieldPath: metadata.name}
                  - name: NODE_RANK
                    valueFrom:
                      fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}
                envFrom:
                  - secretRef: {name: sglang-ep}
                securityContext:
                  readOnlyRootFilesystem: true
                  allowPrivilegeEscalation: false
                  capabilities:
                    add: [IPC_LOCK]
                resources:
                  limits: {nvidia.com/gpu: 8, rdma/ib: 1}
                # SGLang's own health check gives up after 20 s. A first start, which compiles, is given an hour.
                startupProbe:
                  {httpGet: &health {path: /health, port: 30000}, timeoutSeconds: 30, periodSeconds: 30, failureThreshold: 120}
                readinessProbe: {httpGet: *health, timeoutSeconds: 30, periodSeconds: 30}
                livenessProbe: {httpGet: *health, timeoutSeconds: 30, periodSeconds: 60, failureThreshold: 5}
                volumeMounts:
                  - {name: models, mountPath: /models, readOnly: true}
                  - {name: state, mountPath: /state, subPathExpr: $(POD)}
                  - {name: tmp, mountPath: /tmp}
                  - {name: shm, mountPath: /dev/shm}

  - apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    metadata: {name: decode}
    spec:
      replicas: 1
      leaderWorkerTemplate:
        size: 4
        restartPolicy: RecreateGroupOnPodRestart
        workerTemplate:
          metadata:
            labels: {app: decode}
            annotations: *scraped
          spec:
            volumes: *volumes
            containers:
              - <<: *server
                args:
                  - --model-path=/models/DeepSeek-V3
                  - --host=0.0.0.0
                  - --admin-api-key=$(SGLANG_ADMIN_API_KEY)
                  - --tp=32
                  - --attn-dp-size=32
                  - --nnodes=4
                  - --node-rank=$(NODE_RANK)
                  - --dist-init-addr=decode-0.decode:5757
                  - --disaggregation-mode=decode
                  - --mem-fraction-static=0.82
                  - --max-running-requests=4096
                  - --cuda-graph-max-bs-decode=128
                  - --moe-a2a-backend=deepep
                  - --moe-runner-backend=deep_gemm
                  - --deepep-mode=low_latency
                  - --ep-num-redundant-experts=32
                  - --load-balance-method=balanced
                  - --enable-eplb
                  - --eplb-algorithm=incremental
                  - --eplb-rebalance-num-iterations=5000
                  - --eplb-save-placement=/state/live.json
                  - --init-expert-location=/state/live.json
                  - --enable-metrics
                  - --ep-mode=baseline

  - apiVersion: v1
    kind: Service
    metadata: {name: router}
    spec:
      selector: {app: router}
      ports:
        - {port: 8000}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: router}
    spec:
      selector:
        matchLabels: {app: router}
      template:
        metadata:
          labels: {app: router}
        spec:
          volumes:
            - {name: tmp, emptyDir: {}}
          containers:
            - name: router
              image: sglang-ep
              command: [python3, -m, sglang_router.launch_router]
              args:
                - --pd-disaggregation
                - --prefill
                - http://prefill-0.prefill:30000
                - "8998"
                - --decode=http://decode-0.decode:30000
                - --host=0.0.0.0
                - --port=8000
              env:
                - {name: HOME, value: /tmp}
              securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
              readinessProbe:
                httpGet: {path: /readiness, port: 8000}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
