# Prometheus rules. docs/operate/monitoring.md says what to do for each alert.
# The rules assume no job names, and each alert keeps the labels of the affected server.
groups:
  - name: twostroke
    rules:
      - alert: TwostrokeServerDown
        expr: up == 0 and on (job, instance) count_over_time(twostroke_requests_in_flight[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The Twostroke server {{ $labels.instance }} can no longer be scraped"

      - alert: TwostrokeEngineDown
        expr: twostroke_engine_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The engine of {{ $labels.instance }} does not respond to its API server"

      - alert: TwostrokeDegraded
        expr: twostroke_degraded == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The router {{ $labels.instance }} has no usable prefill and decode pair for a model"

      - alert: TwostrokeRequestsFailing
        expr: >-
          sum without (route, status) (rate(twostroke_requests_total{status=~"5.."}[5m]))
          / sum without (route, status) (rate(twostroke_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail"

      - alert: TwostrokeRequestsRefused
        expr: >-
          sum without (route, status) (rate(twostroke_requests_total{status="429"}[5m]))
          / sum without (route, status) (rate(twostroke_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} get HTTP 429 because the queues are full"

      - alert: TwostrokeWorkerUnusable
        expr: twostroke_worker_healthy == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The router {{ $labels.instance }} cannot use the worker {{ $labels.worker }}"

      - alert: TwostrokeHandoffsFailing
        expr: rate(twostroke_kv_transfers_failed_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV hand-offs keep failing on {{ $labels.instance }}"

      - alert: TwostrokePagesInQuarantine
        expr: twostroke_kv_pages_quarantined > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} KV pages on {{ $labels.instance }} are quarantined after failed hand-offs"

      - alert: TwostrokePromptsWaiting
        expr: histogram_quantile(0.9, rate(twostroke_stage_seconds_bucket{stage="queue"}[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p90 queueing time on {{ $labels.instance }} is {{ $value | humanizeDuration }}"

      - alert: TwostrokeDecodeFull
        expr: histogram_quantile(0.9, rate(twostroke_stage_seconds_bucket{stage="admission"}[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p90 wait for free KV cache on {{ $labels.instance }} is {{ $value | humanizeDuration }}"

      - alert: TwostrokeRetracting
        expr: rate(twostroke_num_retractions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps retracting (preempting) requests for lack of KV cache"

      - alert: TwostrokeSlowTransfers
        expr: histogram_quantile(0.9, rate(twostroke_stage_seconds_bucket{stage="transfer"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p90 wait for KV transfer on {{ $labels.instance }} is {{ $value | humanizeDuration }}"

      - alert: TwostrokeSlowFirstToken
        expr: histogram_quantile(0.99, rate(twostroke_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 TTFT on {{ $labels.instance }} is {{ $value | humanizeDuration }}"

      - alert: TwostrokeSlowTokens
        expr: histogram_quantile(0.99, rate(twostroke_inter_token_latency_seconds_bucket[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 ITL on {{ $labels.instance }} is {{ $value | humanizeDuration }}"
