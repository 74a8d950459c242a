-- A sweep has several records only if its registry was restarted.
SELECT
    sweep_id, any_value(panel) AS panel, any_value(whole_cluster) AS whole_cluster,
    min(started_at) AS started_at, max(finished_at) AS finished_at,
    max(nodes) AS nodes, list_distinct(flatten(list(troubles))) AS troubles
FROM stored_sweeps
GROUP BY sweep_id
ORDER BY started_at
