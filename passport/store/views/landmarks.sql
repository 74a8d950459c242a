-- The few passports of each device that say where it stands: its first, its last two probes, its last three
-- failures, and its newest of each sort.
WITH every AS NOT MATERIALIZED (FROM summed_landmarks UNION ALL FROM tail_passports),
sorts AS (
    SELECT device_id, list_concat(max(measured_at, 2) FILTER (status <> 'not_probed'), [min(measured_at)]) AS times FROM every GROUP BY device_id
    UNION ALL
    SELECT device_id, max(measured_at, 3)
    FROM every
    WHERE status IN ('failed', 'timeout') AND ok_cells = 0 AND present
    GROUP BY device_id
    UNION ALL
    SELECT device_id, [max(measured_at)]
    FROM every
    GROUP BY device_id, present, ok_cells > 0, cores, cpu_quota, ray_node_id IS NULL, copy_bytes_per_s IS NULL
)
FROM every SEMI JOIN (SELECT device_id, unnest(times) AS measured_at FROM sorts) USING (device_id, measured_at)
