-- The fields of passport.cost.Profile, for every device that was ever seen.
WITH copies AS (
    SELECT
        device_id,
        arg_max(coalesce(copy_one_thread_bytes_per_s, copy_bytes_per_s), measured_at) AS copy_bytes_per_s,
        -- Lanes copy through page-locked memory.
        arg_max(pinned_to_device_bytes_per_s, measured_at) AS to_device_bytes_per_s,
        arg_max(to_host_bytes_per_s, measured_at) AS to_host_bytes_per_s
    FROM landmarks
    GROUP BY device_id
),
wrong AS (
    SELECT device_id, list(DISTINCT kernel_class) AS wrong_classes
    FROM (
        SELECT device_id, kernel_class FROM in_force SEMI JOIN (FROM cells WHERE status = 'wrong') USING (device_id)
        WHERE backend <> 'user'
        GROUP BY device_id, kernel_class, op, dtype, size, m, k, n
        HAVING bool_and(status = 'wrong')
    )
    GROUP BY device_id
)
SELECT
    device_id, device_kind, device_model, node, ray_node_id, state, cores, memory_bytes, driver_version,
    CASE
        WHEN quarantined THEN 'quarantined'
        WHEN retired AND NOT absent THEN 'retired'
        WHEN failing THEN 'failing'
        WHEN last_ok_at IS NULL THEN 'unmeasured'
        ELSE coalesce(health, 'healthy')
    END AS live_state,
    epoch(last_ok_at) AS measured_at, copy_bytes_per_s, to_device_bytes_per_s, to_host_bytes_per_s, wrong_classes
FROM standing LEFT JOIN copies USING (device_id) LEFT JOIN wrong USING (device_id)
ORDER BY node, device_id
