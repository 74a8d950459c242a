-- Each device's best cell on each class's reference problem. $1: a node, or NULL for all.
WITH reference AS (
    SELECT l.*
    FROM latest AS l
    JOIN classes AS c ON (l.kernel_class, l.op, l.size) = (c.kernel_class, c.op, c.reference_size)
    WHERE dtype = 'float32' AND (m IS NULL OR (m = k AND k = n))
    QUALIFY 1 = row_number() OVER (PARTITION BY device_id, l.kernel_class ORDER BY latency_s NULLS LAST)
)
SELECT
    d.node, d.device_id, d.device_kind, d.device_model, d.state,
    kernel_class, status, rank, rel_score, latency_s, throughput, throughput_unit
FROM devices AS d LEFT JOIN reference USING (device_id)
WHERE $1::VARCHAR IS NULL OR d.node = $1 OR (starts_with(d.node, $1 || '~'))
ORDER BY avg(ln(rel_score)) OVER (PARTITION BY d.device_id) DESC NULLS LAST, d.node, d.device_id, kernel_class
