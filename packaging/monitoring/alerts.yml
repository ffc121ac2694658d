# Alert rules for Prometheus. docs/metrics.md says how to scrape, and alerts.test.yml tests some of them.
# The thresholds are starting points.
groups:
  - name: leveret-node
    rules:
      - alert: LeveretDown
        expr: up{job="leveret"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: LeveretMemoryAlarm
        expr: rabbitmq_alarms_memory_used_watermark == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is low on memory, and blocks publishers. `leveret status` says who holds it."
      - alert: LeveretDiskAlarm
        expr: rabbitmq_alarms_free_disk_space_watermark == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is low on disk space, and blocks publishers."
      - alert: LeveretDiskFilling
        expr: predict_linear(rabbitmq_disk_space_available_bytes[1h], 4 * 3600) < rabbitmq_disk_space_available_limit_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "At this rate {{ $labels.instance }} has a disk alarm within four hours."
      - alert: LeveretDescriptorsLow
        expr: rabbitmq_process_open_fds / rabbitmq_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will soon refuse clients for lack of file descriptors."
      - alert: LeveretReactorSaturated
        expr: rate(leveret_reactor_busy_seconds_total[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Reactor {{ $labels.reactor }} of {{ $labels.instance }} is busy over 90 % of the time."
      - alert: LeveretSlowDisk
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(leveret_reactor_sync_seconds_bucket[5m]))) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take over 100 ms, and confirms wait for them."
      - alert: LeveretStalls
        expr: rate(leveret_stall_seconds_total{cause!="alarm"}[5m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} stalls for over 5 % of the time ({{ $labels.cause }}). See `leveret list stalls`."
      - alert: LeveretAuditLinesDropped
        expr: increase(leveret_log_lines_dropped_total{kind="audit"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} dropped lines of its audit trail, since its log is not being read."
      - alert: LeveretFailedLogins
        expr: sum by (instance) (increase(rabbitmq_auth_attempts_failed_total[5m])) > 20
        labels: {severity: warning}
        annotations:
          summary: "Over 20 logins failed on {{ $labels.instance }} in five minutes. Its log says whose."

  - name: leveret-messages
    rules:
      - alert: LeveretQueueBehind
        expr: leveret_queue_behind_seconds > 300
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.queue \"A queue\" }} on {{ $labels.instance }} is over five minutes behind."
      - alert: LeveretSlowConfirms
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(leveret_confirm_seconds_bucket[5m]))) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Confirms on {{ $labels.instance }} take over 250 ms."
      - alert: LeveretUnroutableMessages
        expr: increase(rabbitmq_global_messages_unroutable_dropped_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped messages that reached no queue. See `leveret list drops`."
      - alert: LeveretMessagesDiscarded
        expr: increase(leveret_messages_discarded_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages died on {{ $labels.instance }}, and no queue took them. See `leveret list drops`."
      - alert: LeveretDeduplicationFull
        expr: increase(leveret_deduplication_overflows_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for more message ids."

  - name: leveret-cluster
    rules:
      - alert: LeveretNoMajority
        expr: leveret_node_has_majority == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not in touch with a majority of its cluster."
      - alert: LeveretPeerDown
        expr: leveret_peer_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.peer }} does not answer {{ $labels.instance }}."
      - alert: LeveretQueuesWithoutLeader
        expr: leveret_replicated_queues_without_leader > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has replicated queues that have no leader."
      - alert: LeveretQueuesDegraded
        expr: leveret_replicated_queues_degraded > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} leads replicated queues that have a member offline."
