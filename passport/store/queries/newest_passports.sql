-- For each device, the newest passport that a sweep measured; failing that, its newest.
FROM landmarks
QUALIFY 1 = row_number() OVER (PARTITION BY device_id ORDER BY ok_cells = 0, ray_node_id IS NULL, measured_at DESC)
