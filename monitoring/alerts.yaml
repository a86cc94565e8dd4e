# Prometheus rules for Tokenray. docs/monitoring.md says how to load them.
groups:
  - name: tokenray
    rules:
      - alert: TokenrayDown
        expr: absent(ray_tokenray_replicas)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No ingress reports. The head or the application is down, or is not scraped.

      - alert: TokenrayModelHasNoReplica
        expr: sum by (model) (ray_tokenray_queued) > 0 and max by (model) (ray_tokenray_replicas) == 0
        for: 20m  # more than a cold start that has to launch a machine
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.model }}, which does not come up. See /status and `ray status`."

      - alert: TokenrayErrors
        expr: >-
          sum by (model) (rate(ray_tokenray_requests_total{status=~"5.."}[5m]))
          / sum by (model) (rate(ray_tokenray_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."

      - alert: TokenrayQueueFull  # a key that is over its rate is refused before it names a model
        expr: sum by (model) (rate(ray_tokenray_requests_total{status="429", model!="none"}[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps refusing requests. Raise max_replicas or the cluster's limit."

      - alert: TokenrayBacklog
        expr: sum by (model) (ray_tokenray_queued) > 0 and max by (model) (ray_tokenray_replicas) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Scaling does not clear the queue of {{ $labels.model }}. See `ray status`."

      - alert: TokenrayKvCacheFull
        expr: sum by (model) (ray_tokenray_waiting) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} lacks KV blocks, or slots for all keys. Give it more memory, or more replicas."

      - alert: TokenrayReplicasKeepDying
        expr: sum by (model) (rate(ray_tokenray_failovers_total[10m])) > 0
        for: 25m  # one lost node raises the rate for 10 minutes
        labels: {severity: warning}
        annotations:
          summary: "Answers of {{ $labels.model }} keep losing their replica."

      - alert: TokenraySlowPath
        expr: min by (model, path) (ray_tokenray_fast_path) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} runs without its fast path {{ $labels.path }}. /status says why."
