-- The newest description of each of a node's devices. $1: the node.
FROM landmarks SEMI JOIN (FROM standing WHERE node = $1) USING (device_id)
QUALIFY 1 = row_number() OVER (PARTITION BY device_id ORDER BY ray_node_id IS NULL, measured_at DESC)
ORDER BY device_kind, device_id
