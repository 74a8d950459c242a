-- Oldest first, with the passports that each holds, roughly.
SELECT batch, sum(if(panel = 'roll call', 0, greatest(nodes, 1)))
FROM stored_sweeps
GROUP BY batch
ORDER BY max(greatest(started_at, finished_at)), batch
