-- One device's cells in two sweeps. $1: the device. $2 and $3: the sweeps.
SELECT kernel_class, count(*) AS cells, median(b.latency_s / a.latency_s) AS ratio
FROM (FROM measurements WHERE device_id = $1 AND sweep_id = $2 AND status = 'ok') AS a
JOIN (FROM measurements WHERE device_id = $1 AND sweep_id = $3 AND status = 'ok') AS b
    USING (kernel_class, op, dtype, size, backend, kernel, revision, threads)
WHERE (a.m, a.k, a.n) IS NOT DISTINCT FROM (b.m, b.k, b.n)
GROUP BY ALL
ORDER BY kernel_class
