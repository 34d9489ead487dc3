rule_files: [../../charts/afterwrite/files/alerts.yaml]
tests:
  - name: a process that has stopped answering, and no other job
    interval: 1m
    input_series:
      - { series: 'up{job="j",instance="a"}', values: 1x4 0x20 }
      - { series: 'afterwrite_journal_size_bytes{job="j",instance="a"}', values: 1x4 stale }
      - { series: 'up{job="other",instance="b"}', values: 0x25 }
    alert_rule_test:
      - { eval_time: 6m, alertname: AfterwriteDown, exp_alerts: [] }
      - eval_time: 20m
        alertname: AfterwriteDown
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: a }
            exp_annotations: { summary: "afterwrite at a does not answer" }

  - name: a source that stays down
    interval: 1m
    input_series:
      - { series: 'afterwrite_source_up{job="j",instance="a",source="db"}', values: 1 0 1 0x9 }
    alert_rule_test:
      - { eval_time: 2m, alertname: AfterwriteSourceDown, exp_alerts: [] }
      - eval_time: 6m
        alertname: AfterwriteSourceDown
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: a, source: db }
            exp_annotations: { summary: "The source db cannot be read" }

  - name: a source that stays behind
    interval: 1m
    input_series:
      - { series: 'afterwrite_source_lag_bytes{job="j",instance="a",source="db"}', values: 300000000x15 0x20 }
      - { series: 'afterwrite_source_lag_messages{job="j",instance="a",source="hub"}', values: 0x15 200000x20 }
    alert_rule_test:
      - { eval_time: 9m, alertname: AfterwriteSourceBehind, exp_alerts: [] }
      - eval_time: 12m
        alertname: AfterwriteSourceBehind
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: a, source: db }
            exp_annotations: { summary: "The source db is far behind" }
      - eval_time: 30m
        alertname: AfterwriteSourceBehind
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: a, source: hub }
            exp_annotations: { summary: "The source hub is far behind" }

  - name: lag that lasts
    interval: 1m
    input_series:
      - { series: 'afterwrite_lag_seconds{job="j",instance="a",trigger="t",sink="s"}', values: 0 90 0 0+60x10 }
    alert_rule_test:
      - { eval_time: 2m, alertname: AfterwriteLagging, exp_alerts: [] }
      - eval_time: 11m
        alertname: AfterwriteLagging
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: a, trigger: t, sink: s }
            exp_annotations: { summary: "t is 8m 0s behind in delivering to s" }

  - name: a gap while running
    interval: 1m
    input_series:
      - { series: 'afterwrite_gaps_total{job="j",instance="a",source="db",reason="damaged"}', values: 0x70 1x80 }
      - { series: 'afterwrite_process_start_time_seconds{job="j",instance="a"}', values: 0x150 }
    alert_rule_test:
      - { eval_time: 65m, alertname: AfterwriteGap, exp_alerts: [] }
      - eval_time: 72m
        alertname: AfterwriteGap
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: a, source: db, reason: damaged }
            exp_annotations: { summary: "The source db has a gap: damaged" }
      - { eval_time: 140m, alertname: AfterwriteGap, exp_alerts: [] }

  - name: a gap that is there at the first scrape
    interval: 1m
    input_series:
      - { series: 'afterwrite_gaps_total{job="j",instance="a",source="db",reason="vanished"}', values: 1x70 }
      - { series: 'afterwrite_process_start_time_seconds{job="j",instance="a"}', values: 0x70 }
    alert_rule_test:
      - eval_time: 1m
        alertname: AfterwriteGap
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: a, source: db, reason: vanished }
            exp_annotations: { summary: "The source db has a gap: vanished" }
      - { eval_time: 65m, alertname: AfterwriteGap, exp_alerts: [] }

  - name: a journal that fills with backlog
    interval: 1m
    input_series:
      - { series: 'afterwrite_journal_backlog_bytes{job="j",instance="a"}', values: 40x9 75x9 }
      - { series: 'afterwrite_journal_max_size_bytes{job="j",instance="a"}', values: 100x20 }
    alert_rule_test:
      - { eval_time: 9m, alertname: AfterwriteJournalFilling, exp_alerts: [] }
      - eval_time: 16m
        alertname: AfterwriteJournalFilling
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: a }
            exp_annotations: { summary: "Undelivered points fill 75% of the journal" }

  - name: a journal that cannot be written
    interval: 1m
    input_series:
      - { series: 'afterwrite_journal_write_errors_total{job="j",instance="a"}', values: 3x9 4+1x5 }
    alert_rule_test:
      - { eval_time: 9m, alertname: AfterwriteJournalFailing, exp_alerts: [] }
      - eval_time: 11m
        alertname: AfterwriteJournalFailing
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: a }
            exp_annotations: { summary: "The journal cannot be written" }

  - name: dropped points
    interval: 1m
    input_series:
      - { series: 'afterwrite_points_dropped_total{job="j",instance="a",trigger="t"}', values: 0x4 9x40 }
      - { series: 'afterwrite_trigger_points_dropped_total{job="j",instance="a",trigger="u"}', values: 0x29 9x10 }
    alert_rule_test:
      - { eval_time: 4m, alertname: AfterwritePointsDropped, exp_alerts: [] }
      - eval_time: 6m
        alertname: AfterwritePointsDropped
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: a, trigger: t }
            exp_annotations: { summary: "A full journal drops points of t" }
      - eval_time: 32m
        alertname: AfterwritePointsDropped
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: a, trigger: u }
            exp_annotations: { summary: "A full journal drops points of u" }

  - name: dead letters until they are dealt with
    interval: 1m
    input_series:
      - { series: 'afterwrite_dead_letters{job="j",instance="a"}', values: 0 3x9 0x5 }
    alert_rule_test:
      - eval_time: 7m
        alertname: AfterwriteDeadLetters
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: a }
            exp_annotations: { summary: "3 dead letters wait" }
      - { eval_time: 12m, alertname: AfterwriteDeadLetters, exp_alerts: [] }

  - name: a reload that has failed
    interval: 1m
    input_series:
      - { series: 'afterwrite_config_last_reload_successful{job="j",instance="a"}', values: 1 0x9 1x5 }
    alert_rule_test:
      - eval_time: 7m
        alertname: AfterwriteReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: a }
            exp_annotations: { summary: "The configuration is invalid, and an older one runs" }
      - { eval_time: 12m, alertname: AfterwriteReloadFailed, exp_alerts: [] }
