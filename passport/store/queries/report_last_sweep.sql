-- When the last sweep ended. One that began after the newest result measured nothing, and does not count.
SELECT floor(epoch(max(coalesce(finished_at, started_at))))::BIGINT
FROM sweeps
WHERE panel NOT IN ('roll call', 'links', 'check') AND started_at <= (SELECT max(last_ok_at) FROM standing)
