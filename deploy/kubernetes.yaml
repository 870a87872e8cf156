# DeepSeek-V3 on 8xH100 nodes: a prefill server on two, a decode server on four, and SGLang's router in front.
#
# It expects:
#   - the image of deploy/Dockerfile, as sglang-ep
#   - a volume claim `models` that has the checkpoint in DeepSeek-V3/
#   - kubectl create secret generic sglang-ep --from-literal=SGLANG_ADMIN_API_KEY=...
#   - RDMA devices under the resource name rdma/ib; change that to your device plugin's
#   - Kubernetes 1.28 or later, for the pod-index label
#
# The servers start as SGLang's EPLB would serve. Under traffic, `sglang-ep trial http://router:8000 --keep-faster`
# measures the gain on both. To keep it over a restart, take --ep-mode out.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Service
    metadata: {name: prefill}
    # A node must find the first one before either is ready.
    spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {app: prefill}}

  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: prefill}
    spec:
      serviceName: prefill
      replicas: 2
      # A server's nodes start together, and are replaced together: delete all its pods to apply a change.
      podManagementPolicy: Parallel
      updateStrategy: {type: OnDelete}
      selector:
        matchLabels: {app: prefill}
      volumeClaimTemplates: &placement
        - metadata: {name: placement}
          spec:
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 1Gi}
      template:
        metadata:
          labels: {app: prefill}
          annotations: &scraped {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
        spec:
          volumes: &volumes
            - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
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
                - --moe-a2a-backend=moonep
                - --deepep-mode=normal
                - --moonep-slot-memory=shared
                - --enable-eplb
                - --eplb-algorithm=incremental
                - --eplb-save-placement=/placement/live.json
                - --init-expert-location=/placement/live.json
                - --enable-metrics
                - --ep-mode=baseline
              env:
                # DeepGEMM, Triton and FlashInfer compile into the home folder.
                - {name: HOME, value: /tmp}
                - name: NODE_RANK
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
              envFrom:
                - secretRef: {name: sglang-ep}
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities:
                  add: [IPC_LOCK]
              resources:
                limits: {nvidia.com/gpu: 8, rdma/ib: 1}
              readinessProbe:
                httpGet: {path: /health, port: 30000}
                timeoutSeconds: 10
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
                - {name: placement, mountPath: /placement}
                - {name: tmp, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}

  - apiVersion: v1
    kind: Service
    metadata: {name: decode}
    spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {app: decode}}

  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: decode}
    spec:
      serviceName: decode
      replicas: 4
      podManagementPolicy: Parallel
      updateStrategy: {type: OnDelete}
      selector:
        matchLabels: {app: decode}
      volumeClaimTemplates: *placement
      template:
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
                - --deepep-mode=low_latency
                - --ep-num-redundant-experts=32
                - --enable-eplb
                - --eplb-algorithm=incremental
                - --eplb-rebalance-num-iterations=5000
                - --eplb-save-placement=/placement/live.json
                - --init-expert-location=/placement/live.json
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
