-- $1: some sweeps.
FROM passports WHERE sweep_id IN (SELECT unnest($1::VARCHAR[]))
