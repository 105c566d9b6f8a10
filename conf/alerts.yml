# Prometheus alert rules for kvd. Name this file under rule_files, and call the scrape job "kvd".
groups:
  - name: kvd
    rules:
      - alert: KvdDown
        expr: up{job="kvd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "kvd on {{ $labels.instance }} does not answer"
          action: "See systemctl status kvd. A large store does not answer while it loads."

      - alert: KvdStalled
        expr: kvd_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A worker on {{ $labels.instance }} makes no progress"
          action: "Check the host for swapping, and restart kvd."

      - alert: KvdRestarting
        expr: resets(kvd_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} keeps restarting"
          action: "See journalctl -u kvd."

      - alert: KvdMemoryFull
        expr: increase(kvd_rejected_full_total[5m]) > 0 and kvd_evicts_when_full == 0
        labels: {severity: critical}
        annotations:
          summary: "kvd on {{ $labels.instance }} refuses writes, because its memory is full"
          action: "Delete keys, raise memory, or set when_full to evict."

      - alert: KvdCacheRefusesWrites
        expr: increase(kvd_rejected_full_total[5m]) > 0 and kvd_evicts_when_full == 1
        labels: {severity: warning}
        annotations:
          summary: "The cache on {{ $labels.instance }} finds no room for some values"
          action: "Look for a client that stopped during a large put, or raise memory."

      # kvd_memory_used includes garbage, which is collected only when writes need the room.
      # A cache is meant to be full, so this leaves it out.
      - alert: KvdMemoryNearlyFull
        expr: kvd_memory_available / kvd_memory_limit < 0.1 and kvd_evicts_when_full == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} has under 10% of its memory available"
          action: "Delete keys or raise memory."

      - alert: KvdDiskFull
        expr: kvd_storage_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "kvd on {{ $labels.instance }} refuses writes, because its disk is full"
          action: "Delete keys, or make room beside storage.dir. Writes then resume by themselves."

      - alert: KvdDiskHung
        expr: kvd_storage_hung == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of kvd on {{ $labels.instance }} does not answer, and writes wait"
          action: "Check the disk and the kernel's log. A restart of kvd will not help."

      - alert: KvdJournalBehind
        expr: kvd_journal_lag_seconds > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The journal on {{ $labels.instance }} is over 5 s behind"
          action: "A crash would lose that much. Check the disk's load."

      - alert: KvdRefusingClients
        expr: rate(kvd_sessions_refused_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} keeps refusing clients"
          action: "The log says why: a wrong secret, a version, sessions.max or the open files."

      - alert: KvdLosingPackets
        expr: rate(kvd_resends_total[5m]) > 0.01 * rate(kvd_frames_out_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} sends over 1% of its replies again"
          action: "Run kvctl doctor, and check the fabric's flow control and rdma.traffic_class."

      - alert: KvdRdmaErrors
        expr: rate(kvd_rdma_errors_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "RDMA work keeps failing on {{ $labels.instance }}"
          action: "Run kvctl doctor, and see the log."

      # Every node reports the whole cluster's slots, so these two fire once for each job.
      - alert: KvdSlotsWithoutPrimary
        expr: max by (job) (kvd_slots_leaderless) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} slots have no primary, so their keys are unavailable"
          action: "Run kvctl cluster. Start the nodes that are down, and check etcd."

      - alert: KvdSlotsLackCopies
        expr: max by (job) (kvd_slots_degraded) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} slots have fewer copies than cluster.replicas"
          action: "Run kvctl cluster. Start the node that is down, or add one with enough memory."

      - alert: KvdFailover
        expr: increase(kvd_cluster_failovers_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} took over slots from a node that failed"
          action: "Its log names the node. If that one was only slow, look for swapping or loss."

      - alert: KvdEtcdDown
        expr: kvd_etcd_down == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "kvd on {{ $labels.instance }} cannot use etcd, so there can be no failover"
          action: "Its log has the cause. Mend etcd before you restart any node."
