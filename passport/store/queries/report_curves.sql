-- Each model's latency against size: the median over its devices of their best float32 cell.
SELECT kernel_class, device_model, device_kind, size, median(latency_s) AS latency_s, median(round_trip_s) AS round_trip_s
FROM (
    SELECT kernel_class, device_model, device_kind, size, device_id, min(latency_s) AS latency_s, min(round_trip_s) AS round_trip_s
    FROM in_force JOIN classes USING (kernel_class, op)
    WHERE ranked AND dtype = 'float32' AND (m IS NULL OR (m = k AND k = n))
    GROUP BY ALL
)
GROUP BY ALL
ORDER BY ALL
