-- How latency on each reference problem changed since the first in view, in thousandths.
-- $1: the devices that get a line for each class.
-- The others get one line, without a class: at each time, the class that had moved most.
WITH best AS (
    -- One thread and all threads stay apart: a fault may slow only one of them, and a check measures only one.
    SELECT device_id, kernel_class, threads > 1 AS threaded, measured_at, min(latency_s)::DOUBLE AS latency_s
    FROM tail_measurements AS r
    SEMI JOIN (SELECT * FROM given_classes) AS c ON r.kernel_class = c.kernel_class AND r.op = c.op AND r.size = c.reference_size
    WHERE status = 'ok' AND dtype = 'float32' AND (m IS NULL OR (m = k AND k = n))
    GROUP BY ALL
),
firsts AS (SELECT device_id, kernel_class, threaded, arg_min(latency_s, measured_at) AS first_s FROM best GROUP BY ALL),
points AS (
    SELECT
        device_id, if(device_id IN (SELECT unnest($1::VARCHAR[])), kernel_class, NULL) AS line, threaded, measured_at,
        round(1000 * (arg_max(latency_s / first_s, abs(ln(latency_s / first_s))) - 1))::BIGINT AS change
    FROM best JOIN firsts USING (device_id, kernel_class, threaded)
    GROUP BY ALL
)
SELECT device_id, line, threaded, list(floor(epoch(measured_at))::BIGINT ORDER BY measured_at), list(change ORDER BY measured_at)
FROM points
GROUP BY ALL
ORDER BY 1, 2, 3
