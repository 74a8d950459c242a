WHERE node = coalesce($1, node)
    AND epoch(now()) - epoch(measured_at) BETWEEN coalesce($3::DOUBLE, '-inf') AND coalesce($2::DOUBLE, 'inf')
