# docs/operations.md says what to do about each.
groups:
  - name: afterwrite
    rules:
      - alert: AfterwriteDown
        expr: up == 0 and on (job, instance) last_over_time(afterwrite_journal_size_bytes[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "afterwrite at {{ $labels.instance }} does not answer"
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
      # A gap is often found at a start, before any scrape has seen the counter at zero.
      - alert: AfterwriteGap
        expr: >-
          increase(afterwrite_gaps_total[1h]) > 0
          or (afterwrite_gaps_total > 0 and on (job, instance) time() - afterwrite_process_start_time_seconds < 3600)
        labels: { severity: critical }
        annotations:
          summary: "The source {{ $labels.source }} has a gap: {{ $labels.reason }}"
      - alert: AfterwriteJournalFilling
        expr: afterwrite_journal_backlog_bytes / afterwrite_journal_max_size_bytes > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Undelivered points fill {{ $value | humanizePercentage }} of the journal"
      - alert: AfterwriteJournalFailing
        expr: increase(afterwrite_journal_write_errors_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The journal cannot be written"
      - alert: AfterwritePointsDropped
        expr: >-
          increase(afterwrite_points_dropped_total[15m]) > 0
          or increase(afterwrite_trigger_points_dropped_total[15m]) > 0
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
