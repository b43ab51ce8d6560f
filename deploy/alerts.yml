# Prometheus alert rules. They expect the nodes in a scrape job named "kvstore".
groups:
  - name: kvstore
    rules:
      - alert: KvstoreUnreachable
        expr: up{job="kvstore"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      - alert: KvstoreNotReady
        expr: kvstore_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready; its /readyz says why"

      - alert: KvstoreMemberDown
        expr: kvstore_members{health="down"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sees a member as down; start, replace or remove it"

      - alert: KvstoreTransactionStuck
        expr: kvstore_oldest_transaction_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot settle a transaction; bring back the members that are down"

      - alert: KvstoreQuorumFailures
        expr: rate(kvstore_quorum_failures_total[5m]) > 0.01 * rate(kvstore_operations_total[5m])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails over 1% of its operations for lack of a quorum"

      - alert: KvstoreSloppyAnswers
        expr: rate(kvstore_sloppy_answers_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers with stand-ins, so reads may be stale"

      - alert: KvstoreUnavailable
        expr: sum without (route, method, status) (rate(kvstore_requests_total{status="503", route!="/readyz"}[5m])) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers 503 more than once a second"

      - alert: KvstoreDiskFailing
        expr: kvstore_disk_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no writes; its log says why"

      - alert: KvstoreDiskFilling
        expr: kvstore_disk_free_bytes < kvstore_disk_used_bytes / 2 or kvstore_disk_free_bytes < 1.5 * kvstore_disk_reserve_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has less free space than half of its database, or is close to its reserve"

      - alert: KvstoreDamageFound
        expr: increase(kvstore_damage_found_total[1h]) > 0 or kvstore_mending == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has found damaged data; see kvstore status"

      - alert: KvstoreClockWrong
        expr: abs(kvstore_clock_error_seconds) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a clock that differs from the cluster's"

      - alert: KvstoreHintsDropped
        expr: increase(kvstore_hints_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for hints; anti-entropy must do their work"

      - alert: KvstoreLongMove
        expr: kvstore_move_running == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been in a move for six hours; see kvstore status"

      - alert: KvstoreSlowSyncs
        expr: histogram_quantile(0.99, rate(kvstore_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} needs over 250 ms for one sync in a hundred"

      - alert: KvstoreLoopLag
        expr: histogram_quantile(0.99, rate(kvstore_loop_lag_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU"

      - alert: KvstoreWarning
        expr: max by (code, member) (kvstore_warning) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} has the warning {{ $labels.code }}; `kvstore status` gives the remedy"
