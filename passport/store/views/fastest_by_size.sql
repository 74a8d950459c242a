SELECT
    *,
    first(device_id ORDER BY round_trip_s NULLS LAST, device_id) OVER problem AS round_trip_device_id,
    count(*) FILTER (is_best AND rank = 1) OVER problem - 1 AS ties
FROM latest
WHERE rank IS NOT NULL
WINDOW problem AS (PARTITION BY kernel_class, op, dtype, size, m, k, n)
QUALIFY 1 = row_number() OVER (problem ORDER BY latency_s, device_id, kernel, threads)
ORDER BY kernel_class, op, dtype, size, m, k, n
