# Every selector names the job, which the chart replaces with its release's. The latencies suit chat: set your own.
groups:
  - name: tokenyard
    rules:
      - alert: TokenyardFrontendsDown
        expr: absent(up{job="tokenyard", component="frontend"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No frontend can be scraped.
          description: The API is down, or Prometheus has the wrong API key.

      - alert: TokenyardRouterDown
        expr: absent(up{job="tokenyard", component="router"} == 1)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The router cannot be scraped.
          description: Frontends go on with the workers that they know, but hear of no new ones.

      # The frontends name every model, and the router only those that have workers.
      - alert: TokenyardNoWorkers
        expr: |
          group by (job, model) (tokenyard_requests_total{job="tokenyard"})
          unless on (job, model) (tokenyard_workers{job="tokenyard", state="ready"} > 0)
          and on (job) (up{job="tokenyard", component="router"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no ready worker."
          description: The supervisor's log says why its workers do not start.

      - alert: TokenyardRequestsFailing
        expr: |
          sum by (job) (rate(tokenyard_refusals_total{job="tokenyard", status=~"500|503"}[5m]))
          > 0.01 * (
            sum by (job) (rate(tokenyard_refusals_total{job="tokenyard", status=~"500|503"}[5m]))
            + sum by (job) (rate(tokenyard_requests_total{job="tokenyard"}[5m]))
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests get a 500 or a 503.
          description: The frontends' logs have each failure, with its request id.

      - alert: TokenyardStreamsFailing
        expr: |
          sum by (job, model) (rate(tokenyard_finishes_total{job="tokenyard", reason="error"}[5m]))
          > 0.01 * sum by (job, model) (rate(tokenyard_finishes_total{job="tokenyard"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the answers of {{ $labels.model }} end in an error."
          description: The frontends' logs have each failure, with its request id.

      - alert: TokenyardWorkersCrashing
        expr: sum by (job, model) (rate(tokenyard_resumptions_total{job="tokenyard", cause="crash"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Streams of {{ $labels.model }} keep losing their workers."
          description: Clients see pauses. The supervisor's log says how the workers ended.

      - alert: TokenyardWorkersRestarting
        expr: sum by (job, model) (increase(tokenyard_worker_deaths_total{job="tokenyard"}[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model }} have died three times or more in 15 minutes."
          description: Each loses its cache. The supervisor's log says how they ended.

      - alert: TokenyardProcessRestarting
        expr: sum by (job, process) (increase(tokenyard_restarts_total{job="tokenyard"}[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.process }} process has been restarted three times or more in 15 minutes."
          description: The log of its command says how it ended.

      - alert: TokenyardLogLinesLost
        expr: sum by (job) (rate(tokenyard_log_lines_lost_total{job="tokenyard"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Log lines are being dropped, and with them the record of requests.
          description: Whatever reads standard error has stopped, or is too slow.

      - alert: TokenyardKernelFallback
        expr: max by (job, model) (tokenyard_worker_fallbacks{job="tokenyard"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.model }} runs plain torch in place of a kernel that failed its self-check."
          description: It is slower. `tokenyard status` names the worker, and its log or `tokenyard check MODEL` says why.

      # A key that meets its own limits is no sign of overload.
      - alert: TokenyardOverloaded
        expr: sum by (job) (rate(tokenyard_key_throttled_total{job="tokenyard", cause="queue_full"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Full queues are turning requests away.
          description: Add workers, and nodes for them.

      - alert: TokenyardKvCacheFull
        expr: |
          sum by (job, model, role) (tokenyard_worker_blocks_in_use{job="tokenyard"})
          > 0.95 * sum by (job, model, role) (tokenyard_worker_blocks{job="tokenyard"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Sequences of {{ $labels.model }} hold over 95% of a pool's KV cache."
          description: Some are preempted, and few prefixes stay cached. Add workers.

      - alert: TokenyardPreempting
        expr: |
          sum by (job, model) (rate(tokenyard_worker_preemptions_total{job="tokenyard"}[5m]))
          > 0.2 * sum by (job, model) (rate(tokenyard_finishes_total{job="tokenyard"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "There is over one preemption for every five answers of {{ $labels.model }}."
          description: Streams pause, and some work is done twice. Add workers, or limit the heaviest keys.

      - alert: TokenyardTierEmpty
        expr: |
          tokenyard_worker_tier_used_bytes{job="tokenyard"} == 0
          and tokenyard_worker_tier_capacity_bytes{job="tokenyard"} > 0
          and on (job, worker) tokenyard_worker_blocks_cached{job="tokenyard"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.worker }} holds nothing, though its pool has cached blocks."
          description: Its disk may be full or read-only. The worker's log says why its saves fail.

      - alert: TokenyardSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (job, model, le) (rate(tokenyard_time_to_first_token_seconds_bucket{job="tokenyard"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty first tokens of {{ $labels.model }} takes over 5 s."
          description: If the time in the queue is long too, add workers or prefill workers.

      - alert: TokenyardSlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (job, model, le) (rate(tokenyard_token_gap_seconds_bucket{job="tokenyard"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty gaps between tokens of {{ $labels.model }} is over 250 ms."
          description: Add prefill workers, or lower --max-num-batched-tokens.
