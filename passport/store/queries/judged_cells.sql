-- What passport.drift.signals takes. Devices and classes are numbered in the order of their names.
SELECT
    series_key(r) AS key, d.number AS device, c.number AS kernel_class,
    hash(r.device_model, d.machine_cores, op, dtype, size, m, k, n, backend, kernel, revision, threads) AS peers,
    backend IN ('cpu', 'cuda') AS built_in, threads,
    hash(op, dtype, size, m, k, n, backend, kernel, revision, threads > 1) AS code
FROM in_force AS r
JOIN (SELECT device_id, machine_cores, row_number() OVER (ORDER BY device_id) - 1 AS number FROM standing) AS d USING (device_id)
JOIN (SELECT kernel_class, row_number() OVER (ORDER BY kernel_class) - 1 AS number FROM classes) AS c USING (kernel_class)
WHERE status = 'wrong' OR tells_of_device(r)
