-- A class's speed over time, as its cells' median latency over their first. $1: the devices.
WITH relative AS (
    SELECT device_id, kernel_class, sweep_id, measured_at,
        latency_s / first(latency_s) OVER (PARTITION BY series_key(r) ORDER BY measured_at) AS ratio
    FROM measurements AS r
    WHERE status = 'ok' AND device_id IN (SELECT unnest($1::VARCHAR[]))
)
SELECT device_id, kernel_class, sweep_id, measured_at, median(ratio) AS ratio
FROM relative
GROUP BY ALL
ORDER BY measured_at, device_id, kernel_class
