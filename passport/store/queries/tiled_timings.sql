-- What MatmulModel is fitted on. $1: the devices. $2: a dtype.
SELECT
    kernel, regexp_extract(kernel, '(\d+)x', 1)::INTEGER AS mr, regexp_extract(kernel, 'x(\d+)', 1)::INTEGER AS nr,
    device_id, m, k, n, latency_s AS seconds
FROM in_force
WHERE list_contains($1::VARCHAR[], device_id) AND dtype = $2 AND status = 'ok' AND backend = 'cpu' AND kernel GLOB 'tiled_*x*'
