SELECT
    device_id, node, kernel_class, since, ratio, kind, cause, evidence, active, found_at,
    if(active, NULL, recorded_at) AS resolved_at
FROM stored_findings
QUALIFY 1 = row_number() OVER (PARTITION BY device_id, kind, kernel_class, found_at ORDER BY recorded_at DESC)
ORDER BY found_at, device_id, kernel_class
