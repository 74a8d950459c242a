-- A class's speed over time, as its cells' median latency over their first. $1: the devices.
WITH relative AS (
    SELECT device_id, kernel_class, sweep_id, measured_at,
        latency_s / first(latency_s) OVER series AS ratio, first(measured_at) OVER series AS since
    FROM measurements AS r
    WHERE status = 'ok' AND device_id IN (SELECT unnest($1::VARCHAR[]))
    WINDOW series AS (PARTITION BY series_key(r) ORDER BY measured_at)
),
-- The cells that a larger panel adds start at 1, and would hide a change in the others.
oldest AS (FROM relative QUALIFY since = min(since) OVER (PARTITION BY device_id, kernel_class, sweep_id))
SELECT device_id, kernel_class, sweep_id, measured_at, median(ratio) AS ratio
FROM oldest
GROUP BY ALL
ORDER BY measured_at, device_id, kernel_class
