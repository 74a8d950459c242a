-- A row for a device's findings of one kind and cause, with their classes, the worst first. `listed` is attention.sql.
-- Every finding that stands is there. Of those that ended, each device has its newest $1.
WITH merged AS (
    SELECT
        device_id, kind, cause, active, resolved_at, bool_or(alarm) AS alarm, min(since) AS since,
        arg_max(ratio, abs(ln(nullif(ratio, 0)))) AS worst,
        string_agg(kernel_class, ' ' ORDER BY ratio DESC, kernel_class) AS classes
    FROM listed
    GROUP BY device_id, kind, cause, active, resolved_at
)
SELECT
    device_id, kind, cause, classes, worst AS ratio, floor(epoch(since))::BIGINT AS since,
    floor(epoch(resolved_at))::BIGINT AS ended, alarm
FROM merged
QUALIFY active OR row_number() OVER (PARTITION BY device_id, active ORDER BY resolved_at DESC) <= $1
-- A fault of one device is news. One that the fleet shares is told once, for all.
ORDER BY alarm DESC, active DESC, kind IN ('fleet', 'stale'), worst DESC NULLS LAST, device_id, kind
