-- $1: a node's name. $2: Ray's id of it, which tells apart nodes that share a name.
FROM landmarks
WHERE device_id IN (
    SELECT device_id FROM standing
    WHERE device_kind = 'gpu' AND NOT retired AND NOT absent AND (ray_node_id = $2 OR (node = $1 AND NOT namesake))
)
QUALIFY measured_at = max(measured_at) OVER (PARTITION BY device_id)
ORDER BY device_id
