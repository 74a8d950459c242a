-- The best cell for each problem. It needs no ranks, which cost more than all the rest.
WITH cell AS MATERIALIZED (FROM source WHERE ranked),
best AS (
    SELECT
        hash(op, dtype, size, m, k, n) AS problem, device_id,
        min(latency_s) AS best_s, min(round_trip_s) AS trip_s,
        arg_min(low_s, latency_s) AS from_s, arg_min(high_s, latency_s) AS to_s
    FROM cell
    GROUP BY ALL
),
top AS (
    SELECT
        problem, min(best_s) AS latency_s, min(to_s) AS high_s,
        arg_min(device_id, (best_s, device_id)) AS device_id,
        arg_min(device_id, (trip_s, device_id)) AS round_trip_device_id
    FROM best
    GROUP BY problem
),
tied AS (SELECT problem, count(*) - 1 AS ties FROM best JOIN top USING (problem) WHERE from_s <= high_s GROUP BY ALL)
SELECT
    cell.* EXCLUDE (ranked, low_s, high_s) REPLACE (nullif(concat_ws(', ', if(ties > 0, 'tie', NULL), doubt), '') AS doubt),
    true AS is_best, epoch(now()) - epoch(measured_at) AS age_s, 1::BIGINT AS rank,
    1.0::DOUBLE AS rel_score, round_trip_device_id, ties, (SELECT count(*) FROM standing WHERE stale) AS stale_devices
FROM cell
JOIN top ON problem = hash(op, dtype, size, m, k, n) AND cell.device_id = top.device_id AND cell.latency_s = top.latency_s
JOIN tied USING (problem)
QUALIFY 1 = row_number() OVER (PARTITION BY problem ORDER BY kernel, threads)
ORDER BY kernel_class, op, dtype, size, m, k, n
