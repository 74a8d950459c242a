-- For each device and cell, the verdict in force, in the revision that the device last ran. It is the newest,
-- unless that shared its device and one of the day before did not.
WITH candidates AS NOT MATERIALIZED (
    FROM summed_cells SEMI JOIN tail_passports USING (device_id)
    UNION ALL
    SELECT *, status, measured_at FROM tail_measurements
),
-- By hashes: grouping whole rows by a dozen columns takes several times the time and the memory.
revisions AS (
    SELECT hash(device_id, backend, op, kernel) AS code, hash(revision) AS revised, max(measured_at) AS run_at
    FROM candidates
    WHERE status IN ('ok', 'wrong')
    GROUP BY ALL
),
-- Results from before another revision ran stay out even if theirs comes back, since a summary has dropped them.
codes AS (
    SELECT code, arg_max(revised, (run_at, revised)) AS revised, coalesce(max(run_at, 2)[2], '-infinity') AS revised_at
    FROM revisions
    GROUP BY code
),
newest AS (
    SELECT
        hash(device_id, op, dtype, size, m, k, n, backend, kernel, threads) AS cell,
        any_value(hash(device_id, backend, op, kernel)) AS code,
        -- A busy or failed probe says nothing of speed, so it does not displace a verdict.
        max(measured_at) FILTER (status IN ('ok', 'wrong')) AS verdict_at,
        max(measured_at) FILTER (status = 'wrong' OR (status = 'ok' AND NOT shared)) AS undisturbed_at,
        arg_max(last_status, last_at) AS last_status,
        max(last_at) AS last_at
    FROM candidates
    GROUP BY cell
),
current AS (
    SELECT
        cell, revised, last_status, last_at,
        if(undisturbed_at > revised_at AND epoch(verdict_at) - epoch(undisturbed_at) < 86400, undisturbed_at, verdict_at) AS kept_at
    FROM newest JOIN codes USING (code)
    WHERE verdict_at >= revised_at
)
FROM summed_cells ANTI JOIN tail_passports USING (device_id)
UNION ALL
SELECT c.* REPLACE (current.last_status AS last_status, current.last_at AS last_at)
FROM candidates AS c
JOIN current
    ON cell = hash(device_id, op, dtype, size, m, k, n, backend, kernel, threads) AND kept_at = measured_at AND revised = hash(revision)
