-- The points of every curve: each device's best kernel for a problem and a thread count.
SELECT device_id, kernel_class, dtype, greatest(threads, 1) AS threads, size, min(latency_s) AS latency_s
FROM latest JOIN classes USING (kernel_class, op)
WHERE status = 'ok' AND (m IS NULL OR (m = k AND k = n))
GROUP BY ALL
ORDER BY device_id
