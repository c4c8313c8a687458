# Alert rules for Prometheus. Name this file under `rule_files`.
groups:
  - name: devagent
    rules:
      - alert: DevagentDeviceFaulty
        expr: devagent_device_health{state=~"unhealthy|missing",kind!="rdma"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is {{ $labels.state }}"
      # This says what to do, and a cordon does not end it. A port with no cable and a card with no driver may be meant so.
      - alert: DevagentDeviceNeedsRemedy
        expr: devagent_device_fault_info{remedy!="wait",code!~"link-down|fabric-address|incomplete"}
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has the fault {{ $labels.code }}; remedy: {{ $labels.remedy }}"
      - alert: DevagentNicWentDown
        expr: devagent_device_usable{kind="rdma"} == 0 and max_over_time(devagent_device_usable[1d]) == 1 unless on (instance, id) devagent_device_health{state="cordoned"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} was usable, and no longer is"
      # A healthy card runs into its limits of power and current, and an idle one has nothing to slow.
      - alert: DevagentDeviceSlowed
        expr: devagent_device_throttled{reason!~"power|current"} == 1 unless on (instance, id) devagent_device_idle_seconds > 60
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is slowed ({{ $labels.reason }})"
      - alert: DevagentDeviceDegraded
        expr: devagent_device_warning_info{code!="gpudirect"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is degraded ({{ $labels.code }})"
      # One setting of the host usually hinders all of its GPUs.
      - alert: DevagentGpudirectHindered
        expr: count by (instance) (devagent_device_warning_info{code="gpudirect"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "GPUDirect is hindered on {{ $labels.instance }}; run devagent doctor as root"
      - alert: DevagentExpectationUnmet
        expr: devagent_unmet_expectations > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} lacks hardware that its config expects; run devagent doctor"
      - alert: DevagentUncorrectedErrors
        expr: increase(devagent_device_errors_total{error=~".*uncorrected|ecc_deferred"}[15m]) > 0
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has new errors ({{ $labels.error }})"
      # Healthy memory has a corrected error now and then.
      - alert: DevagentCorrectedErrorStorm
        expr: increase(devagent_device_errors_total{error=~".*ecc_corrected"}[1h]) > 10000
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has a storm of corrected ECC errors"
      - alert: DevagentHeldAndIdle
        expr: devagent_device_holder_info and on (instance, id) devagent_device_idle_seconds > 1800
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is held, and has done nothing for half an hour"
      - alert: DevagentTrespass
        expr: devagent_device_trespassers > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is used by someone other than its lease's user"
      - alert: DevagentAgentHasProblems
        expr: devagent_problems > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot do all of its work; run devagent doctor"
      - alert: DevagentAgentSilent
        expr: up == 0 and on (instance, job) max_over_time(devagent_build_info[1d])
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer"
