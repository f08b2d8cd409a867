# For `promtool test rules`: when each alert fires, and what it lets pass.

rule_files: [../../config/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a broker that is down is noticed, and a short restart or another job is not
    interval: 1m
    input_series:
      - { series: 'up{job="zurau", instance="a"}', values: 1 0 1 1 0 0 }
      - { series: 'up{job="web", instance="b"}', values: 0x5 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 2m }
      - expr: *firing
        eval_time: 5m
        exp_samples: [{ labels: '{alertname="ZurauBrokerDown"}', value: 1 }]

  - name: every fault of the cluster fires once it has lasted
    interval: 1m
    input_series:
      - { series: 'zurau_zookeeper_connected{job="zurau"}', values: 1 1 0x12 }
      - { series: 'zurau_active_controller{job="zurau", instance="a"}', values: 1 0 0x12 }
      - { series: 'zurau_active_controller{job="zurau", instance="b"}', values: 0 1 0x12 }
      - { series: 'zurau_offline_partitions{job="zurau"}', values: 0 0 2x12 }
      - { series: 'zurau_under_min_isr_partitions{job="zurau"}', values: 0 0 2x12 }
      - { series: 'zurau_under_replicated_partitions{job="zurau"}', values: 0 0 2x12 }
      - { series: 'zurau_follower_out_of_sync_partitions{job="zurau"}', values: 0 0 2x12 }
      - { series: 'zurau_unclean_elections_total{job="zurau"}', values: 3x5 4x8 }
      - { series: 'zurau_offline_log_directories{job="zurau"}', values: 0x5 1x8 }
      - { series: 'zurau_secrets_reload_failing{job="zurau"}', values: 0 0 1x12 }
      - { series: 'zurau_names_withheld{job="zurau"}', values: 0 0 1x12 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m }
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="ZurauZooKeeperLost"}', value: 1 }
          - { labels: '{alertname="ZurauNoController"}', value: 1 }
          - { labels: '{alertname="ZurauPartitionsOffline"}', value: 1 }
          - { labels: '{alertname="ZurauUnderMinIsr"}', value: 1 }
          - { labels: '{alertname="ZurauUnderReplicated"}', value: 1 }
          - { labels: '{alertname="ZurauFollowerSlow"}', value: 1 }
          - { labels: '{alertname="ZurauUncleanElection"}', value: 1 }
          - { labels: '{alertname="ZurauLogDirOffline"}', value: 1 }
          - { labels: '{alertname="ZurauSecretRefused"}', value: 1 }
          - { labels: '{alertname="ZurauMetricsNeedLogin"}', value: 1 }

  - name: a disk that is nearly full differs from one that will be
    interval: 1m
    input_series:
      - { series: 'zurau_disk_size_bytes{directory="low"}', values: 1000x30 }
      - { series: 'zurau_disk_free_bytes{directory="low"}', values: 140x30 }
      - { series: 'zurau_disk_size_bytes{directory="falling"}', values: 1000x30 }
      - { series: 'zurau_disk_free_bytes{directory="falling"}', values: 390-3x30 }
      - { series: 'zurau_disk_size_bytes{directory="roomy"}', values: 1000x30 }
      - { series: 'zurau_disk_free_bytes{directory="roomy"}', values: 900-5x30 }
    promql_expr_test:
      - expr: count by (alertname, directory) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="ZurauDiskFilling", directory="low"}', value: 1 }
          - { labels: '{alertname="ZurauDiskFullSoon", directory="falling"}', value: 1 }

  - name: a flood is new, large, and one client's
    interval: 15s
    input_series:
      - series: zurau_client_requests_total{instance="a", client_id="asking"}
        values: 0+15x300 4500+15000x40
      - series: zurau_client_received_bytes_total{instance="a", client_id="writing"}
        values: _x300 0+900000000x40
      - series: zurau_client_sent_bytes_total{instance="a", client_id="reading"}
        values: _x300 0+900000000x40
      - series: zurau_client_requests_total{instance="b", client_id="always large"}
        values: 0+15000x340
      - series: zurau_client_requests_total{instance="c", client_id="(other)"}
        values: _x300 0+30000x40
      - series: zurau_client_requests_total{instance="c", client_id="one of many"}
        values: _x300 0+15000x40
      - series: zurau_client_requests_total{instance="d", client_id="alone but slow"}
        values: _x300 0+6000x40
    promql_expr_test:
      - expr: count by (alertname, client_id) (ALERTS{alertstate="firing"})
        eval_time: 82m
        exp_samples:
          - { labels: '{alertname="ZurauClientFlooding", client_id="asking"}', value: 1 }
          - { labels: '{alertname="ZurauClientFlooding", client_id="writing"}', value: 1 }
          - { labels: '{alertname="ZurauClientFlooding", client_id="reading"}', value: 1 }

  - name: a group that is stuck is named, and one that keeps up or was left behind is not
    interval: 1m
    input_series:
      - { series: 'zurau_group_lag_seconds{group="billing", topic="orders"}', values: 0+60x5 }
      - { series: 'zurau_group_lag_seconds{group="audit", topic="orders"}', values: 10x5 }
      - { series: 'zurau_group_lag_seconds{group="console-consumer-7"}', values: 0+60x5 }
    alert_rule_test:
      - alertname: ZurauConsumerStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, group: billing, topic: orders }
            exp_annotations:
              summary: Group billing is 5m 0s behind in orders
              runbook: docs/operations.md#a-consumer-group-is-stuck

  - name: a transaction hangs once it has outlived the longest timeout
    interval: 1m
    input_series:
      - { series: 'zurau_transaction_max_timeout_seconds{instance="a"}', values: 900x20 }
      - { series: 'zurau_open_transaction_seconds{instance="a", topic="t"}', values: 0+60x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 17m }
      - expr: *firing
        eval_time: 18m
        exp_samples: [{ labels: '{alertname="ZurauTransactionHanging"}', value: 1 }]

  - name: certificates count for two weeks before their end, and a broker's own after it too
    interval: 1m
    input_series:
      - series: zurau_certificate_expiry_timestamp_seconds{store="keystore", subject="soon"}
        values: 1200000x5
      - series: zurau_certificate_expiry_timestamp_seconds{store="keystore", subject="later"}
        values: 1300000x5
      - series: zurau_certificate_expiry_timestamp_seconds{store="keystore", subject="expired"}
        values: 1x5
      - series: zurau_certificate_expiry_timestamp_seconds{store="truststore", subject="ca"}
        values: 1200000x5
      - series: zurau_certificate_expiry_timestamp_seconds{store="truststore", subject="old ca"}
        values: 1x5
    promql_expr_test:
      - expr: count by (alertname, subject) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="ZurauCertificateExpiring", subject="soon"}', value: 1 }
          - { labels: '{alertname="ZurauCertificateExpiring", subject="expired"}', value: 1 }
          - { labels: '{alertname="ZurauCertificateExpiring", subject="ca"}', value: 1 }

  - name: a client that keeps failing to log in is named, and a typing error is not
    interval: 1m
    input_series:
      - { series: 'zurau_user_failed_logins_total{user="alice"}', values: 0+6x5 }
      - { series: 'zurau_user_failed_logins_total{user="bob"}', values: 1 1 1 1 2 2 }
    promql_expr_test:
      - expr: count by (alertname, user) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: '{alertname="ZurauLoginsFailing", user="alice"}', value: 1 }]
