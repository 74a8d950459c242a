-- Each device and class, on the cells that one sweep measured and another tried. $1: the old sweep. $2: the new one.
-- $3: the ratio above which a class is slower. $4: a device, or NULL for all.
WITH tried AS NOT MATERIALIZED (SELECT *, series_key(r) AS series FROM measurements AS r WHERE $4::VARCHAR IS NULL OR device_id = $4),
pairs AS (
    SELECT
        device_id, kernel_class, a.threads, b.status = 'ok' AS ok, a.shared OR b.shared AS shared,
        if(ok, b.latency_s / a.latency_s, NULL) AS ratio, tells_of_device(a) AND tells_of_device(b) AS telling,
        1 = rank() OVER (
            PARTITION BY device_id, kernel_class ORDER BY NOT ok, abs(ln(a.size / reference_size)), a.size DESC
        ) AS at_reference
    FROM (FROM tried WHERE sweep_id = $1 AND status = 'ok') AS a
    JOIN (FROM tried WHERE sweep_id = $2 AND status IN ('ok', 'wrong', 'failed', 'timeout')) AS b
        USING (device_id, kernel_class, series)
    LEFT JOIN (SELECT kernel_class, reference_size FROM classes) USING (kernel_class)
)
SELECT
    device_id, kernel_class, count(*) FILTER (ok) AS cells, count(*) FILTER (NOT ok) AS failed_cells,
    gravest(class_medians(c), $3::DOUBLE) AS ratio,
    -- A median stands while fewer than half of its cells are disturbed.
    if(
        greatest(avg(shared::INTEGER) FILTER (ok), avg(shared::INTEGER) FILTER (ok AND at_reference)) >= 0.5, 'shared', NULL
    ) AS doubt
FROM pairs AS c
GROUP BY device_id, kernel_class
ORDER BY device_id, kernel_class
