-- Each device's passport from the last sweep that measured it, and its cells of the last $1 seconds.
WITH fresh AS (
    SELECT device_id, list(struct_pack(kernel_class, op, dtype, size, m, k, n, backend, kernel, revision, threads)) AS cells
    FROM in_force
    WHERE status = 'ok' AND epoch(now()) - epoch(measured_at) < $1
    GROUP BY device_id
)
SELECT p.*, state, cells
FROM landmarks AS p JOIN standing USING (device_id) LEFT JOIN fresh USING (device_id)
WHERE ok_cells > 0 AND p.ray_node_id IS NOT NULL
QUALIFY measured_at = max(measured_at) OVER (PARTITION BY device_id)
