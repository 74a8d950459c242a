-- Each device's newest changes of state: $1 for each action, so that verdicts cannot crowd out a quarantine.
SELECT device_id, floor(epoch(recorded_at))::BIGINT AS at, state, action, reason
FROM states
QUALIFY row_number() OVER (PARTITION BY device_id, action ORDER BY recorded_at DESC) <= $1
ORDER BY recorded_at
