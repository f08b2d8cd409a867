# Alerts for zurau. Each cluster is one job, whose name begins with "zurau". `runbook` names the
# section of the manual that has the cause and the command.

groups:
  - name: zurau-availability
    rules:
      - alert: ZurauBrokerDown
        expr: up{job=~"zurau.*"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus"
          runbook: docs/operations.md#a-broker-is-down

      - alert: ZurauZooKeeperLost
        expr: zurau_zookeeper_connected == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach ZooKeeper, or ZooKeeper has no quorum"
          runbook: docs/operations.md#zookeeper-has-lost-its-quorum

      - alert: ZurauNoController
        expr: sum by (job) (zurau_active_controller) != 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} has {{ $value }} controllers"
          runbook: docs/operations.md#zookeeper-has-lost-its-quorum

      - alert: ZurauPartitionsOffline
        expr: sum by (job) (zurau_offline_partitions) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have no leader"
          runbook: docs/operations.md#a-broker-is-down

      - alert: ZurauUnderMinIsr
        expr: sum by (job) (zurau_under_min_isr_partitions) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} refuse writes with acks=all"
          runbook: docs/operations.md#a-broker-is-down

      - alert: ZurauUnderReplicated
        expr: sum by (job) (zurau_under_replicated_partitions) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} lack a replica"
          runbook: docs/operations.md#a-broker-is-down

      - alert: ZurauFollowerSlow
        expr: sum by (job, follower) (zurau_follower_out_of_sync_partitions) > 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: >-
            Broker {{ $labels.follower }} runs, but is out of sync in {{ $value }} partitions
          runbook: docs/operations.md#a-follower-is-slow

      - alert: ZurauUncleanElection
        expr: increase(zurau_unclean_elections_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "An unclean election in {{ $labels.job }} may have lost acknowledged records"
          runbook: docs/operations.md#after-a-lost-disk-or-a-power-cut

  - name: zurau-disks
    rules:
      - alert: ZurauLogDirOffline
        expr: zurau_offline_log_directories > 0
        labels: { severity: critical }
        annotations:
          summary: "A log directory of {{ $labels.instance }} has failed"
          runbook: docs/operations.md#after-a-lost-disk-or-a-power-cut

      - alert: ZurauDiskFilling
        expr: zurau_disk_free_bytes / zurau_disk_size_bytes < 0.15
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.directory }} on {{ $labels.instance }} has
            {{ $value | humanizePercentage }} of its disk free
          runbook: docs/operations.md#a-disk-is-filling

      - alert: ZurauDiskFullSoon
        expr: |
          predict_linear(zurau_disk_free_bytes[1h], 4 * 3600) < 0
          and zurau_disk_free_bytes / zurau_disk_size_bytes < 0.4
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.directory }} on {{ $labels.instance }} will be full within four hours
          runbook: docs/operations.md#a-disk-is-filling

  - name: zurau-clients
    rules:
      # One client makes over half of a broker's load, and that is a lot. A client that was at least
      # a third as busy an hour ago is taken for a large one, and not for a flood.
      - alert: ZurauClientFlooding
        expr: |
          (
            rate(zurau_client_requests_total{client_id!="(other)"}[1m]) > 500
            > on (job, instance) group_left ()
              sum by (job, instance) (rate(zurau_client_requests_total[1m])) / 2
            unless rate(zurau_client_requests_total[1m])
              < 3 * rate(zurau_client_requests_total[10m] offset 1h)
          ) or (
            rate(zurau_client_received_bytes_total{client_id!="(other)"}[1m]) > 50e6
            > on (job, instance) group_left ()
              sum by (job, instance) (rate(zurau_client_received_bytes_total[1m])) / 2
            unless rate(zurau_client_received_bytes_total[1m])
              < 3 * rate(zurau_client_received_bytes_total[10m] offset 1h)
          ) or (
            rate(zurau_client_sent_bytes_total{client_id!="(other)"}[1m]) > 50e6
            > on (job, instance) group_left ()
              sum by (job, instance) (rate(zurau_client_sent_bytes_total[1m])) / 2
            unless rate(zurau_client_sent_bytes_total[1m])
              < 3 * rate(zurau_client_sent_bytes_total[10m] offset 1h)
          )
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: >-
            Client {{ $labels.client_id }} of {{ $labels.user }} floods {{ $labels.instance }}
          runbook: docs/operations.md#a-client-floods-a-broker

      # Each run of the console consumer leaves a group behind that nobody will use again.
      - alert: ZurauConsumerStuck
        expr: |
          max by (job, group, topic) (zurau_group_lag_seconds{group!~"console-consumer-.*"}) > 120
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: >-
            Group {{ $labels.group }} is {{ $value | humanizeDuration }} behind in
            {{ $labels.topic }}
          runbook: docs/operations.md#a-consumer-group-is-stuck

      # A coordinator would have ended it by now.
      - alert: ZurauTransactionHanging
        expr: |
          zurau_open_transaction_seconds
          > on (job, instance) group_left () zurau_transaction_max_timeout_seconds
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "A transaction hangs in {{ $labels.topic }}-{{ $labels.partition }}"
          runbook: docs/operations.md#a-transaction-hangs

  - name: zurau-security
    rules:
      # A large truststore usually holds some authority that expired long ago and is not missed.
      - alert: ZurauCertificateExpiring
        expr: |
          zurau_certificate_expiry_timestamp_seconds - time() < 14 * 86400
          unless zurau_certificate_expiry_timestamp_seconds{store="truststore"} < time()
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.subject }} in the {{ $labels.store }} of {{ $labels.instance }} has
            {{ $value | humanizeDuration }} left
          runbook: docs/operations.md#a-certificate-is-expiring

      - alert: ZurauSecretRefused
        expr: zurau_secrets_reload_failing == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} cannot use a new certificate or password; its log says why
          runbook: docs/operations.md#a-new-secret-is-not-taken

      - alert: ZurauLoginsFailing
        expr: sum by (job, user) (increase(zurau_user_failed_logins_total[2m])) > 3
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Logins as {{ $labels.user }} keep failing"
          runbook: docs/operations.md#logins-fail

      - alert: ZurauMetricsNeedLogin
        expr: zurau_names_withheld == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Prometheus has no login at {{ $labels.instance }}, so most alerts cannot fire"
          runbook: docs/monitoring.md#tls-and-logins
