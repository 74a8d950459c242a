-- The devices whose newest probe failed. Their state tells of that only after several failures.
WITH newest AS (
    -- A probe that found the device busy says nothing new.
    FROM landmarks
    WHERE status NOT IN ('busy', 'not_probed') OR ok_cells > 0
    QUALIFY 1 = row_number() OVER (PARTITION BY device_id ORDER BY measured_at DESC)
)
SELECT device_id, usable, status, coalesce(reason, status) AS reason, ok_cells, floor(epoch(measured_at))::BIGINT AS at
FROM newest JOIN (SELECT device_id, usable FROM standing) USING (device_id)
WHERE status IN ('failed', 'timeout')
ORDER BY device_id
