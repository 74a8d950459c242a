-- Departed devices count as peers: they are often the only ones.
WITH best AS (
    SELECT device_id, kernel_class, min(latency_s) AS latency_s, arg_min_null(doubt, latency_s) AS doubt
    FROM on_reference
    WHERE status = 'ok'
    GROUP BY ALL
)
SELECT
    device_id, node, device_kind, device_model, cores, state, kernel_class, latency_s,
    count(*) OVER alike - 1 AS n_peers,
    if(n_peers > 0, median(latency_s) OVER alike / latency_s, NULL) AS vs_model_median,
    if(n_peers > 0, 100 * percent_rank() OVER (alike ORDER BY latency_s DESC), NULL) AS percentile,
    doubt
FROM best JOIN standing USING (device_id)
WINDOW alike AS (PARTITION BY device_model, cores, kernel_class)
