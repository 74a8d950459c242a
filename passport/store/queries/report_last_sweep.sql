-- When a sweep last measured anything. A roll call measures nothing, and a check's passport has no Ray node.
SELECT floor(epoch(max(measured_at)))::BIGINT FROM landmarks WHERE ok_cells > 0 AND ray_node_id IS NOT NULL
