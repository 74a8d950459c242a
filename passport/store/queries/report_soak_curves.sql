-- The speed during each device's newest soak, averaged down to at most $1 points.
WITH samples AS (
    SELECT *, ceil($1 * elapsed_s / max(elapsed_s) OVER (PARTITION BY device_id, measured_at)) AS point
    FROM stored_soaks
    QUALIFY measured_at = max(measured_at) OVER (PARTITION BY device_id)
),
points AS (
    SELECT device_id, max(elapsed_s) AS end_s, weighted_avg(throughput, span_s) AS speed
    FROM samples
    GROUP BY device_id, point
)
SELECT device_id, list(end_s ORDER BY end_s), list(speed ORDER BY end_s) FROM points GROUP BY ALL
