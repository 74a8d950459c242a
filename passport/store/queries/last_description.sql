-- $1: Ray's id of a node.
FROM landmarks WHERE ray_node_id = $1
QUALIFY measured_at = max(measured_at) OVER (PARTITION BY device_id)
ORDER BY device_kind, device_id
