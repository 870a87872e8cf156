# Prometheus alert rules for sglang-ep. docs/operating.md says what to do about each.
groups:
  - name: sglang-ep
    rules:
      - alert: SglangEpPrefillUneven
        expr: |
          sglang_ep_step_share{phase="prefill", part="waiting"} > 0.1
          and ignoring (phase, part, mode) sglang_ep_mode{mode="on"} == 1
          and ignoring (part) rate(sglang_ep_steps_total{phase="prefill"}[5m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Prefill on {{ $labels.instance }} still waits for its busiest rank.
      - alert: SglangEpSlowerThanBaseline
        expr: |
          sglang_ep_trial{figure="high"} < 0.99
          and ignoring (phase, figure, mode) sglang_ep_mode{mode="on"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A trial on {{ $labels.instance }} found {{ $labels.phase }} slower than under SGLang's EPLB.
      - alert: SglangEpSlowRank
        expr: sglang_ep_rank_slowness > 1.15
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.instance }} is slow for its load.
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
      - alert: SglangEpStopped
        expr: sglang_ep_mode{mode="off"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: No placement on {{ $labels.instance }} has followed the load for an hour.
      - alert: SglangEpLeftOff
        expr: sglang_ep_mode{mode="on"} == 0
        for: 1d
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has paid for balancing's memory for a day, and does not use it."
