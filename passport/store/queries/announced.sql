-- What `watch` tells of: findings and quarantines, open or ended within 30 days, and what else `attention` alarms on.
-- Only those last have no `found_at`: nothing stores them.
WITH changes AS (
    FROM states WHERE (state = 'quarantined') <> coalesce(previous = 'quarantined', false)
),
episodes AS (
    SELECT device_id, kind, kernel_class, since, ratio, cause, kind NOT IN ('speedup', 'bench') AS alarm, found_at, resolved_at
    FROM drift
    -- Two registries may find the same at once.
    QUALIFY found_at >= coalesce(max(coalesce(resolved_at, 'infinity')) OVER (
        PARTITION BY device_id, kind, kernel_class ORDER BY found_at ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ), found_at)
    UNION ALL BY NAME
    SELECT
        device_id, state AS kind, recorded_at AS since, reason AS cause, true AS alarm, recorded_at AS found_at,
        lead(recorded_at) OVER (PARTITION BY device_id ORDER BY recorded_at) AS resolved_at
    FROM changes
    QUALIFY state = 'quarantined'
),
everything AS (
    FROM episodes WHERE resolved_at IS NULL OR epoch(now()) - epoch(resolved_at) < 30 * 86400
    UNION ALL BY NAME
    SELECT DISTINCT ON (device_id, kind) device_id, kind, kernel_class, since, ratio, cause, alarm
    FROM attention ANTI JOIN (FROM episodes WHERE resolved_at IS NULL) USING (device_id, kind)
    WHERE alarm AND kind <> 'quarantined'
)
SELECT
    node, device_id, kind, kernel_class, if(isfinite(ratio), ratio, NULL) AS ratio, cause, alarm,
    strftime(timezone('UTC', COLUMNS('^(since|found_at|resolved_at)$')), '%Y-%m-%dT%H:%M:%S.%fZ')
FROM everything JOIN (SELECT device_id, node FROM standing) USING (device_id)
