# Values for prometheus-adapter's own chart. They offer each pool's signal to its HorizontalPodAutoscaler.
# A worker with --dp-size has a series for each replica.
rules:
  custom:
    - seriesQuery: twostroke_queued_prompt_tokens{namespace!="",pod!=""}
      resources: &pods
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: twostroke_kv_usage{namespace!="",pod!=""}
      resources: *pods
      metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
