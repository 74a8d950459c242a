-- Latency on each reference problem, over the first in view. $1: the devices that get a line for each class.
-- The others get one line, the median of their classes.
WITH best AS (
    SELECT device_id, kernel_class, measured_at, min(latency_s) AS latency_s
    FROM tail_measurements AS r
    SEMI JOIN (SELECT * FROM given_classes) AS c ON r.kernel_class = c.kernel_class AND r.op = c.op AND r.size = c.reference_size
    -- One thread, which sweeps and checks both measure.
    WHERE status = 'ok' AND dtype = 'float32' AND threads <= 1 AND (m IS NULL OR (m = k AND k = n))
    GROUP BY ALL
),
firsts AS (SELECT device_id, kernel_class, arg_min(latency_s, measured_at) AS first_s FROM best GROUP BY ALL),
points AS (
    SELECT
        device_id, if(device_id IN (SELECT unnest($1::VARCHAR[])), kernel_class, 'all classes') AS line,
        epoch(measured_at)::BIGINT AS second, round(median(latency_s::DOUBLE / first_s), 3) AS ratio
    FROM best JOIN firsts USING (device_id, kernel_class)
    GROUP BY ALL
)
SELECT device_id, line, list(second ORDER BY second), list(ratio ORDER BY second) FROM points GROUP BY ALL ORDER BY 1, 2
