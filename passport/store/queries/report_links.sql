-- The newest reading of each direction. Rows that are kept only as a link's past have no speed, and stay out.
SELECT from_node, to_node, bytes_per_s, latency_s, status, floor(epoch(measured_at))::BIGINT AS at
FROM recent_links
WHERE bytes_per_s IS NOT NULL OR status <> 'ok'
QUALIFY 1 = row_number() OVER (PARTITION BY from_node, to_node ORDER BY measured_at DESC)
ORDER BY status = 'local', bytes_per_s NULLS FIRST, from_node, to_node
