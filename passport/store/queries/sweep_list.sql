-- The newest first. A roll call only notes which nodes are there.
SELECT
    sweep_id, started_at, panel, whole_cluster, nodes,
    epoch(finished_at) - epoch(started_at) AS duration_s, len(troubles) AS troubles
FROM sweeps
WHERE panel <> 'roll call'
ORDER BY started_at DESC
