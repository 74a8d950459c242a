SELECT
    recorded_at, device_id, node,
    lag(state) OVER (PARTITION BY device_id ORDER BY recorded_at) AS previous, state, action, reason
FROM stored_verdicts
-- Two registries may come to the same verdict at once.
QUALIFY action <> 'judge' OR state IS DISTINCT FROM previous
ORDER BY recorded_at, device_id
