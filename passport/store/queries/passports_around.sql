-- For each device, its last passports before a time and its newest. $1: the devices. $2: their times.
SELECT p.*
FROM stored_passports AS p JOIN (SELECT unnest($1::VARCHAR[]) AS device_id, unnest($2::DOUBLE[]) AS since) USING (device_id)
WHERE ok_cells > 0
QUALIFY row_number() OVER (PARTITION BY device_id, epoch(measured_at) < since ORDER BY measured_at DESC)
    <= if(epoch(measured_at) < since, 8, 1)
ORDER BY measured_at
