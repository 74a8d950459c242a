-- Only a function's newest revision, since the times of another cannot be compared with it.
FROM benches
QUALIFY revision = arg_max(revision, measured_at) OVER (
        -- Lambdas share a name, so only their code tells them apart.
        PARTITION BY function, if(ends_with(function, '<lambda>'), code_hash, ''), arguments_hash, threads
    )
    -- A busy device says nothing new.
    AND 1 = row_number() OVER (
        PARTITION BY function, revision, arguments_hash, threads, device_id ORDER BY status = 'busy', measured_at DESC
    )
ORDER BY function, arguments, arguments_hash, threads, code_hash, round_trip_s, device_id
