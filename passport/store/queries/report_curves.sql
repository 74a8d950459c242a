-- Latency against size: the best usable device of each model and core count.
-- `fastest_by_size` chooses among the same rows, so its winner is the lowest curve.
SELECT kernel_class, device_model, device_kind, cores, size, min(latency_s) AS latency_s, min(round_trip_s) AS round_trip_s
FROM in_force JOIN classes USING (kernel_class, op) JOIN (SELECT device_id, cores FROM standing) USING (device_id)
WHERE ranked AND dtype = 'float32' AND (m IS NULL OR (m = k AND k = n))
GROUP BY ALL
ORDER BY ALL
