# Prometheus rules for `passport serve`, scraped as the job "passport".
groups:
  - name: passport
    rules:
      # Passport has confirmed these already, so they need not wait.
      - alert: PassportDeviceDegraded
        expr: passport_device_state{state="degraded"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device_id }} on {{ $labels.node }} is slow. `passport drift` says why."
      - alert: PassportFleetSlowed
        expr: passport_devices{state="slowed"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} devices slowed together. `passport drift` says why; `passport accept --fleet` takes it as normal."
      - alert: PassportDeviceQuarantined
        expr: passport_device_state{state="quarantined"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device_id }} on {{ $labels.node }} gets no work until `passport release`."
      - alert: PassportDeviceFailing
        expr: passport_device_state{state="failing"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device_id }} on {{ $labels.node }} fails its probes. `passport drift` has the error."
      - alert: PassportGpuVanished
        expr: passport_finding{kind="vanished"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} is up, but no longer shows {{ $labels.device_id }}."
      - alert: PassportDeviceNeedsAttention
        expr: passport_finding{kind=~"contention|cores|missing|pcie_width|slow_core|link_.*"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device_id }} on {{ $labels.node }}: {{ $labels.kind }}."
      - alert: PassportProbeFailed
        expr: passport_probe_failed == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The newest probe of {{ $labels.device_id }} on {{ $labels.node }} failed. `passport drift` has the error."
      - alert: PassportStale
        expr: passport_age_seconds > 7 * 86400
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.device_id }} was not measured for a week. If it is always busy, run `passport check` before jobs."
      - alert: PassportDown
        expr: up{job="passport"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "`passport serve` does not answer, or cannot read its store."
