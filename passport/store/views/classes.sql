-- Computed once.
FROM built_in_classes
UNION ALL
SELECT unnest(arg_max(own, started_at))
FROM (SELECT started_at, unnest(classes) AS own FROM stored_sweeps)
GROUP BY own.kernel_class
