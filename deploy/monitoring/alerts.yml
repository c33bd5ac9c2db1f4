# Prometheus rules for one toolway cluster, scraped under job="toolway".
groups:
  - name: toolway
    rules:
      - alert: ToolwayProcessDown
        expr: up{job="toolway"} == 0 or toolway_process_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.process }} does not answer."
          description: Read its log. The other replicas carry its work meanwhile.

      - alert: ToolwayNoWorker
        expr: absent(toolway_worker_calls)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker reports, so agents may be unable to call anything.
          description: Check the workers, and that Prometheus reaches their --metrics-listen.

      - alert: ToolwayNoSearch
        expr: absent(toolway_index_tools)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No retrieval service reports, so search_tools finds nothing.
          description: Check the retrieval services. Calls by name go on meanwhile.

      - alert: ToolwayStoreUnreachable
        expr: toolway_store_reachable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The control plane {{ $labels.instance }} cannot reach its store.
          description: Check etcd. Calls go on, but config cannot change and sessions cannot move.

      - alert: ToolwayControlPlaneUnheard
        expr: toolway_control_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} hears no control plane, so no revocation reaches it."
          description: Check the control planes, and this member's token and certificate.

      - alert: ToolwayConfigBehind
        # Against the past, so that a config which changes all the time keeps nobody behind.
        expr: toolway_config_version < scalar(min_over_time(max(toolway_config_version)[2m:15s]))
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still serves config version {{ $value }}."
          description: "`toolway status` says whether it refused a newer one, and why."

      - alert: ToolwayBackendDown
        expr: max by (toolway_backend) (toolway_backend_down) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A worker reaches no replica of {{ $labels.toolway_backend }}.
          description: "`toolway status` and the console show the last error."

      - alert: ToolwayCallsFailing
        expr: max by (toolway_backend) (toolway_backend_failing) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Most calls to {{ $labels.toolway_backend }} fail, through no fault of their callers.
          description: "`toolway status` and the console show the cause."

      - alert: ToolwayMemberSilent
        expr: sum(toolway_silent_members) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A worker or retrieval service has stopped reporting, and calls to it may hang.
          description: "`toolway status` names it. End its process, so that another takes its place."

      - alert: ToolwayCallsLimited
        expr: |
          sum(rate(mcp_server_operation_duration_seconds_count{toolway_outcome="limited"}[5m]))
            / sum(rate(mcp_server_operation_duration_seconds_count[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are turned away by a limit or a full queue."
          description: The audit log names the callers. Raise the limit, or the backend's `max_calls`.

      - alert: ToolwayCatalogStale
        expr: max by (toolway_backend) (toolway_catalog_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The tools of {{ $labels.toolway_backend }} cannot be read.
          description: Its last good catalog stays in use. `toolway status` gives the cause.

      - alert: ToolwaySearchDegraded
        expr: toolway_index_degraded == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Search on {{ $labels.instance }} is not at its best.
          description: "`toolway status` gives the cause. Check the model's download and Milvus."

      - alert: ToolwayWorkerSaturated
        expr: rate(process_cpu_seconds_total[5m]) > 0.85 and toolway_worker_calls
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.instance }} {{ $labels.process }} uses nearly all of its one core.
          description: Add workers.
