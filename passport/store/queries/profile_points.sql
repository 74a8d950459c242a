-- The points of every curve: each device's best kernel for a problem and a thread count.
WITH slowed AS (
    SELECT device_id, kernel_class, max(since) AS since, max(ratio) AS ratio
    FROM drift
    WHERE active AND kind IN ('slowdown', 'fleet', 'contention') AND ratio > 1
    GROUP BY ALL
)
SELECT
    device_id, kernel_class, dtype, greatest(threads, 1) AS threads, size,
    -- What was not measured again since the device slowed is taken to have slowed with it.
    min(latency_s * if(measured_at < since, ratio, 1)) AS latency_s,
    arg_min(doubt IS NOT NULL, latency_s) AS doubtful
FROM in_force JOIN classes USING (kernel_class, op) LEFT JOIN slowed USING (device_id, kernel_class)
WHERE status = 'ok' AND (m IS NULL OR (m = k AND k = n))
GROUP BY ALL
ORDER BY device_id
