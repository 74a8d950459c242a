-- Findings, and the devices that are not well without one. $1: also those that ended over 30 days ago.
WITH listed AS (
    SELECT
        node, device_id, state, kind, kernel_class, since, ratio, cause, evidence, active, resolved_at,
        active AND kind NOT IN ('speedup', 'bench') AS alarm
    FROM drift JOIN (SELECT device_id, state FROM standing) USING (device_id)
    WHERE active OR $1 OR epoch(now()) - epoch(resolved_at) < 30 * 86400
),
combined AS (
    FROM listed
    UNION ALL BY NAME
    SELECT node, device_id, state, state AS kind, reason AS cause, true AS active, state <> 'suspect' AS alarm
    FROM devices ANTI JOIN (FROM listed WHERE alarm) USING (device_id)
    WHERE state IN ('suspect', 'slowed', 'degraded', 'failing', 'quarantined')
    UNION ALL BY NAME
    -- No stored finding could say this: where nothing is measured, nothing is judged.
    SELECT
        node, device_id, state, 'stale' AS kind, coalesce(last_ok_at, first_seen) AS since, true AS active, true AS alarm,
        format('not measured for {} days', floor((epoch(now()) - epoch(since)) / 86400)::BIGINT) AS cause
    FROM standing
    WHERE stale
    UNION ALL BY NAME
    SELECT s.node, device_id, state, 'failing' AS kind, true AS active, true AS alarm, arg_max(l.reason, measured_at) AS cause
    FROM standing AS s JOIN landmarks AS l USING (device_id)
    WHERE fails_in_part AND usable AND l.status = 'failed'
    GROUP BY s.node, device_id, state
)
FROM combined
ORDER BY alarm DESC, active DESC, state = 'quarantined' DESC, kind = 'vanished' DESC, ratio DESC NULLS LAST, device_id, kernel_class
