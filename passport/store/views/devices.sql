WITH history AS (
    SELECT
        device_id,
        arg_max(p, measured_at) AS newest,
        min(measured_at) AS first_seen,
        max(measured_at) FILTER (present) AS last_seen,
        max(measured_at) FILTER (ok_cells > 0) AS last_ok_at
    FROM (
        SELECT device_id, measured_at, node, ray_node_id, device_kind, device_model, present, ok_cells,
            cores, memory_bytes, driver_version
        FROM stored_passports
    ) AS p
    GROUP BY device_id
),
-- Only a finished sweep of the whole cluster can vouch for an absence.
roll_call AS (SELECT max(started_at) AS roll_call_at FROM sweeps WHERE whole_cluster AND finished_at IS NOT NULL)
SELECT
    device_id, newest.node, newest.ray_node_id, newest.device_kind, newest.device_model,
    CASE
        WHEN NOT newest.present THEN 'missing'
        WHEN last_seen < roll_call_at THEN 'missing'
        WHEN last_ok_at IS NULL THEN 'unmeasured'
        ELSE 'healthy'
    END AS state,
    state NOT IN ('quarantined', 'missing', 'retired') AS usable,
    first_seen, last_seen, last_ok_at, newest.cores, newest.memory_bytes, newest.driver_version
FROM history, roll_call
