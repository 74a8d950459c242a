WITH own AS (
    SELECT sweep_id, node, device_id, list(struct_pack({cell}) ORDER BY {cell}) AS cells
    FROM stored_measurements {chosen}
    GROUP BY ALL
),
records AS (
    SELECT sweep_id, struct_pack(panel, whole_cluster, started_at, finished_at, nodes, troubles, classes) AS sweep
    FROM sweeps JOIN (SELECT sweep_id, any_value(classes) AS classes FROM stored_sweeps GROUP BY ALL) USING (sweep_id)
)
SELECT {format} AS format, p.*, sweep, coalesce(cells, []) AS cells
FROM (FROM stored_passports {chosen}) AS p JOIN records USING (sweep_id) LEFT JOIN own USING (sweep_id, node, device_id)
ORDER BY measured_at, device_id
