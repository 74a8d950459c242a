-- $1: a node.
SELECT p.*, panel FROM passports AS p JOIN sweeps USING (sweep_id)
WHERE device_id IN (SELECT device_id FROM standing WHERE node = $1) AND panel <> 'roll call'
ORDER BY measured_at, device_id
