# Prometheus alert rules for sglang-ep. docs/rollout.md says what to do about each.
groups:
  - name: sglang-ep
    rules:
      - alert: SglangEpPrefillUneven
        expr: |
          sglang_ep_phase_balancedness{phase="prefill", stage="computed"} < 0.85
          and ignoring (phase, stage, mode) sglang_ep_mode{mode="on"} == 1
          and ignoring (stage) rate(sglang_ep_steps_total{phase="prefill"}[5m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Prefill on {{ $labels.instance }} still waits for its busiest rank.
      - alert: SglangEpMakesPrefillWorse
        expr: |
          sglang_ep_phase_balancedness{phase="prefill", stage="routed"}
          - ignoring (stage) sglang_ep_phase_balancedness{phase="prefill", stage="computed"} > 0.02
          and rate(sglang_ep_steps_total{phase="prefill"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Prefill on {{ $labels.instance }} is less even than plain dispatch would make it.
      - alert: SglangEpJobLate
        expr: increase(sglang_ep_late_jobs_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A background job on {{ $labels.instance }} has missed its deadline.
      - alert: SglangEpRebalanceFailed
        expr: increase(sglang_ep_skipped_rebalances_total{reason="failed"}[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: A rebalance on {{ $labels.instance }} failed, and the old placement goes on serving.
      - alert: SglangEpLeftOff
        expr: sglang_ep_mode{mode="on"} == 0
        for: 1d
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has paid for balancing's memory for a day, and is not balancing."
