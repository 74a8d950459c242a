-- The fields of passport.drift.verdict.Standing.
WITH recent AS (
    SELECT device_id, measured_at, shared OR (status = 'busy' AND reason LIKE '%outside Ray%') AS loaded
    FROM landmarks
    WHERE status <> 'not_probed'
    QUALIFY row_number() OVER (PARTITION BY device_id ORDER BY measured_at DESC) <= 2
),
contended AS (SELECT device_id, min(measured_at) AS since FROM recent GROUP BY ALL HAVING count_if(loaded) = 2),
capacities AS (
    SELECT
        device_id,
        arg_max(least(p.cores, cpu_quota), measured_at) AS capacity,
        max(least(p.cores, cpu_quota)) FILTER (measured_at > accepted_at OR accepted_at IS NULL) AS most_capacity,
        max(measured_at) AS capacity_since
    FROM landmarks AS p JOIN standing USING (device_id)
    WHERE p.cores IS NOT NULL
    GROUP BY ALL
)
SELECT
    device_id, node, device_kind, state, stored_state, namesake, ray_node_id IS NOT NULL, absent, retired,
    bool_or(NOT absent) OVER (PARTITION BY node),
    coalesce(epoch(coalesce(last_seen, first_seen)), 0), coalesce(epoch(last_ok_at), 0), coalesce(epoch(roll_call_at), 0),
    coalesce(epoch(accepted_at), 0), coalesce(epoch(released_at), 0), coalesce(epoch(doubted_at), 0),
    coalesce(epoch(since), 0), capacity, most_capacity, coalesce(epoch(capacity_since), 0),
    failure, coalesce(epoch(failing_since), 0), coalesce(throttled, false)
FROM standing LEFT JOIN contended USING (device_id) LEFT JOIN capacities USING (device_id)
ORDER BY device_id
