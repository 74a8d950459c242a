-- Each device's best cell on each class's reference problem. $1: some nodes, or NULL for all.
WITH reference AS (
    FROM ranking__on_reference
    QUALIFY 1 = row_number() OVER (PARTITION BY device_id, kernel_class ORDER BY latency_s NULLS LAST)
),
marked AS (SELECT *, rank IS NOT NULL AND count(*) OVER (PARTITION BY kernel_class, rank) > 1 AS tied FROM reference)
SELECT
    d.node, d.device_id, d.device_kind, d.device_model, d.state,
    kernel_class, status, rank, rel_score, latency_s, throughput, throughput_unit, tied, doubt, age_s
FROM devices AS d LEFT JOIN marked USING (device_id)
WHERE $1::VARCHAR[] IS NULL OR list_contains($1::VARCHAR[], d.node)
ORDER BY avg(ln(rel_score)) OVER (PARTITION BY d.device_id) DESC NULLS LAST, d.node, d.device_id, kernel_class
