-- Each device and class, on the cells that one sweep measured and another tried. $1: the old sweep. $2: the new one.
SELECT
    device_id, kernel_class,
    count(*) FILTER (b.status = 'ok') AS cells,
    count(*) FILTER (b.status <> 'ok') AS failed_cells,
    median(b.latency_s / a.latency_s) FILTER (b.status = 'ok') AS ratio,
    -- A median stands while fewer than half of its cells are disturbed.
    if(avg((a.shared OR b.shared)::INTEGER) FILTER (b.status = 'ok') >= 0.5, 'shared', NULL) AS doubt
FROM (FROM measurements WHERE sweep_id = $1 AND status = 'ok') AS a
JOIN (FROM measurements WHERE sweep_id = $2 AND status IN ('ok', 'wrong', 'failed', 'timeout')) AS b
    USING (device_id, kernel_class, op, dtype, size, backend, kernel, revision, threads)
WHERE (a.m, a.k, a.n) IS NOT DISTINCT FROM (b.m, b.k, b.n)
GROUP BY device_id, kernel_class
ORDER BY device_id, kernel_class
