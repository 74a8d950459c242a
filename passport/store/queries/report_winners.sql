-- The rows that `passport fastest --size` chooses from.
SELECT kernel_class, size, device_id, latency_s, throughput, doubt, round_trip_device_id
FROM fastest_by_size JOIN classes USING (kernel_class, op)
WHERE dtype = 'float32' AND (m IS NULL OR (m = k AND k = n))
ORDER BY kernel_class, size
