-- A class's speed over time, as the change of its cells' latency since their first. $1: the devices.
WITH relative AS (
    SELECT device_id, kernel_class, sweep_id, measured_at, size, threads,
        latency_s / first(latency_s) OVER series AS ratio, first(measured_at) OVER series AS since,
        tells_of_device(r) AND first(tells_of_device(r)) OVER series AS telling
    FROM measurements AS r
    WHERE status = 'ok' AND device_id IN (SELECT unnest($1::VARCHAR[]))
    WINDOW series AS (PARTITION BY series_key(r) ORDER BY measured_at)
),
-- The cells that a larger panel adds start at 1, and would hide a change in the others.
oldest AS (FROM relative QUALIFY since = min(since) OVER (PARTITION BY device_id, kernel_class, sweep_id)),
marked AS (
    SELECT *, 1 = rank() OVER (
        PARTITION BY device_id, kernel_class, sweep_id ORDER BY abs(ln(size / reference_size)), size DESC
    ) AS at_reference
    FROM oldest LEFT JOIN (SELECT kernel_class, reference_size FROM classes) USING (kernel_class)
)
SELECT device_id, kernel_class, sweep_id, measured_at, gravest(class_medians(c), 1.1) AS ratio
FROM marked AS c
GROUP BY device_id, kernel_class, sweep_id, measured_at
ORDER BY measured_at, device_id, kernel_class
