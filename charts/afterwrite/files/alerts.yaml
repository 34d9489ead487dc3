# docs/reference/operations.md says what to do about each.
groups:
  - name: afterwrite
    rules:
      # A target that does not answer cannot say whose it is. It is ours by the name of its job, by what its
      # address or its pod has served, or because this alert has already found so.
      - alert: AfterwriteDown
        expr: >-
          up{job=~".*afterwrite[^/]*"} == 0
          or (up == 0 and on (job, instance) last_over_time(afterwrite_journal_size_bytes[1d]))
          or (up{pod!=""} == 0 and on (job, namespace, pod, container) last_over_time(afterwrite_journal_size_bytes[1d]))
          or (up == 0 and on (job, instance) last_over_time(ALERTS{alertname="AfterwriteDown"}[1d]))
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "afterwrite at {{ $labels.instance }} does not answer"
      # A pod that has no address is no target. With its ServiceMonitor, the chart counts the release's pods instead.
      - alert: AfterwriteMissing
        expr: >-
          absent(afterwrite_journal_size_bytes)
          unless on () (up{job=~".*afterwrite[^/]*"} or ALERTS{alertname="AfterwriteDown"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus finds no afterwrite to scrape"
      - alert: AfterwriteSourceDown
        expr: afterwrite_source_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The source {{ $labels.source }} cannot be read"
      - alert: AfterwriteSourceBehind
        expr: afterwrite_source_lag_bytes > 256 * 1024 ^ 2 or afterwrite_source_lag_messages > 100000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The source {{ $labels.source }} is far behind"
      - alert: AfterwriteLagging
        expr: afterwrite_lag_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.trigger }} is {{ $value | humanizeDuration }} behind in delivering to {{ $labels.sink }}"
      # A gap is often found at a start, before any scrape has seen the counter at zero, and `increase` misses that.
      # So a count also fires if its process is new, or if its series is, as after a reload.
      # A source that stores its gaps is left to the next rule.
      - alert: AfterwriteGap
        expr: >-
          (increase(afterwrite_gaps_total[1h]) > 0
          or (afterwrite_gaps_total > 0 and on (job, instance) time() - afterwrite_process_start_time_seconds < 3600)
          or ((afterwrite_gaps_total > 0 unless afterwrite_gaps_total offset 1h)
          and on (job, instance) afterwrite_process_start_time_seconds offset 1h))
          unless on (job, instance, source) afterwrite_gaps_open
        labels: { severity: critical }
        annotations:
          summary: "The source {{ $labels.source }} has a gap: {{ $labels.reason }}"
      - alert: AfterwriteGapOpen
        expr: afterwrite_gaps_open > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The source {{ $labels.source }} has gaps that are not healed: {{ $value }}"
      - alert: AfterwriteJournalFilling
        expr: afterwrite_journal_backlog_bytes / afterwrite_journal_max_size_bytes > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Undelivered points fill {{ $value | humanizePercentage }} of the journal"
      - alert: AfterwriteJournalFailing
        expr: >-
          increase(afterwrite_journal_write_errors_total[5m]) > 0
          or (afterwrite_journal_write_errors_total > 0 and on (job, instance) time() - afterwrite_process_start_time_seconds < 300)
        labels: { severity: critical }
        annotations:
          summary: "The journal cannot be written"
      - alert: AfterwritePointsDropped
        expr: >-
          increase(afterwrite_points_dropped_total[15m]) > 0
          or (afterwrite_points_dropped_total > 0 and on (job, instance) time() - afterwrite_process_start_time_seconds < 900)
          or ((afterwrite_points_dropped_total > 0 unless afterwrite_points_dropped_total offset 15m)
          and on (job, instance) afterwrite_process_start_time_seconds offset 15m)
          or increase(afterwrite_trigger_points_dropped_total[15m]) > 0
          or (afterwrite_trigger_points_dropped_total > 0 and on (job, instance) time() - afterwrite_process_start_time_seconds < 900)
          or ((afterwrite_trigger_points_dropped_total > 0 unless afterwrite_trigger_points_dropped_total offset 15m)
          and on (job, instance) afterwrite_process_start_time_seconds offset 15m)
        labels: { severity: critical }
        annotations:
          summary: "A full journal drops points of {{ $labels.trigger }}"
      - alert: AfterwriteDeadLetters
        expr: afterwrite_dead_letters > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} dead letters wait"
      - alert: AfterwriteReloadFailed
        expr: afterwrite_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The configuration is invalid, and an older one runs"
      - alert: AfterwriteDefinitionInvalid
        expr: afterwrite_definitions_invalid > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} triggers or streams that SQL made do not fit the configuration, and do not run"
      - alert: AfterwriteTriggerHalted
        expr: afterwrite_trigger_halted == 1
        labels: { severity: critical }
        annotations:
          summary: "The trigger {{ $labels.trigger }} has halted at a failed send"
      - alert: AfterwriteJournalDamaged
        expr: >-
          increase(afterwrite_journal_damaged_bytes_total[1h]) > 0
          or (afterwrite_journal_damaged_bytes_total > 0
          and on (job, instance) time() - afterwrite_process_start_time_seconds < 3600)
        labels: { severity: critical }
        annotations:
          summary: "Part of the journal is damaged, and its points are not delivered"
      # A limit of 0 is one that is not known.
      - alert: AfterwriteCdcFilling
        expr: afterwrite_source_cdc_size_bytes / (afterwrite_source_cdc_max_size_bytes > 0) > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The cdc_raw of {{ $labels.source }} is {{ $value | humanizePercentage }} full"
      - alert: AfterwriteCdcFull
        expr: afterwrite_source_cdc_size_bytes / (afterwrite_source_cdc_max_size_bytes > 0) > 0.8
        labels: { severity: critical }
        annotations:
          summary: >-
            The cdc_raw of {{ $labels.source }} is {{ $value | humanizePercentage }} full, and Cassandra refuses
            writes once it has no room
      - alert: AfterwriteTriggerSetAside
        expr: afterwrite_trigger_set_aside == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The trigger {{ $labels.trigger }} does not run, since its saved state cannot be restored"
      # The window spans the pauses of a slow device. `for` is over twice as long, so two stray points do not fire.
      - alert: AfterwriteSourceWarnings
        expr: increase(afterwrite_source_warnings_total[20m]) > 0
        for: 45m
        labels: { severity: warning }
        annotations:
          summary: "The source {{ $labels.source }} keeps warning of points: {{ $labels.reason }}"
          description: "The status page and afterwrite's log name an example series and the setting that mends it."
      - alert: AfterwriteTriggerWarnings
        expr: increase(afterwrite_trigger_warnings_total[20m]) > 0
        for: 45m
        labels: { severity: warning }
        annotations:
          summary: "The trigger {{ $labels.trigger }} keeps warning of points: {{ $labels.reason }}"
          description: "The status page and afterwrite's log name an example series and the setting that mends it."
      - alert: AfterwriteSinkWarnings
        expr: increase(afterwrite_sink_warnings_total[20m]) > 0
        for: 45m
        labels: { severity: warning }
        annotations:
          summary: "The sink {{ $labels.sink }} keeps warning of points: {{ $labels.reason }}"
          description: "The status page and afterwrite's log name an example series and the setting that mends it."
