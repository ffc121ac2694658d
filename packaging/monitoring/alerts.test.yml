# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'leveret_queue_behind_seconds{instance="a", vhost="/", queue="stuck"}', values: 0+60x10}
      - {series: 'leveret_queue_behind_seconds{instance="a", vhost="/", queue="healthy"}', values: 1x10}
      - {series: 'leveret_queue_behind_seconds{instance="b"}', values: 0+60x10}
      - {series: 'leveret_confirm_seconds_bucket{instance="a", le="0.25"}', values: 0+90x10}
      - {series: 'leveret_confirm_seconds_bucket{instance="a", le="1"}', values: 0+100x10}
      - {series: 'leveret_confirm_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x10}
      - {series: 'rabbitmq_auth_attempts_failed_total{instance="a", protocol="amqp091"}', values: 0+3x10}
      - {series: 'rabbitmq_auth_attempts_failed_total{instance="a", protocol="http"}', values: 0+3x10}
      - {series: 'rabbitmq_auth_attempts_failed_total{instance="b", protocol="http"}', values: 0+1x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: LeveretQueueBehind, exp_alerts: []}
      - eval_time: 10m
        alertname: LeveretQueueBehind
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, vhost: /, queue: stuck}
            exp_annotations: {summary: stuck on a is over five minutes behind.}
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: A queue on b is over five minutes behind.}
      - eval_time: 10m
        alertname: LeveretSlowConfirms
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Confirms on a take over 250 ms.}
      - eval_time: 10m
        alertname: LeveretFailedLogins
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Over 20 logins failed on a in five minutes. Its log says whose.}
