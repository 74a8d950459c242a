-- For each device and cell, the newest verdict, in the revision that the device last ran.
WITH candidates AS NOT MATERIALIZED (
    FROM summed_cells SEMI JOIN tail_passports USING (device_id)
    UNION ALL
    SELECT *, status, measured_at FROM tail_measurements
),
-- By hashes: grouping whole rows by a dozen columns takes several times the time and the memory.
newest AS (
    SELECT
        hash(device_id, op, dtype, size, m, k, n, backend, kernel, threads) AS cell,
        any_value(hash(device_id, backend, op, kernel)) AS code,
        -- A busy or failed probe says nothing of speed, so it does not displace a verdict.
        max(measured_at) FILTER (status IN ('ok', 'wrong')) AS verdict_at,
        arg_max(hash(revision), measured_at) FILTER (status IN ('ok', 'wrong')) AS revised,
        arg_max(last_status, last_at) AS last_status,
        max(last_at) AS last_at
    FROM candidates
    GROUP BY cell
),
current AS (
    FROM newest JOIN (SELECT code, arg_max(revised, verdict_at) AS revised FROM newest GROUP BY code) USING (code, revised)
)
FROM summed_cells ANTI JOIN tail_passports USING (device_id)
UNION ALL
SELECT c.* REPLACE (current.last_status AS last_status, current.last_at AS last_at)
FROM candidates AS c
JOIN current ON cell = hash(device_id, op, dtype, size, m, k, n, backend, kernel, threads) AND verdict_at = measured_at
